"""A skill's own packages, installed by the real uv from a folder of wheels made here."""

import io
import os
import tarfile
import zipfile

import pytest

from skillyard.common.settings import load_settings
from skillyard.packs.locking import lock
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.sandbox import landlock
from support.runners import Pool


def write_wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def write_source(folder, name, backend):
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as archive:
        for path, text in {"pyproject.toml": project, "backend.py": backend}.items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    folder.mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{folder}']\n")
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    return folder


def test_two_skills_use_conflicting_versions_ahead_of_the_platforms_own(tmp_path, index):
    code = """
        import rich
        def run(ctx): return rich.VERSION, subprocess.getoutput("python -c 'import rich; print(rich.VERSION)'")
    """
    versions = ("0.0.1", "0.0.2")
    with Pool(tmp_path) as pool:
        for version in versions:
            write_wheel(index, "rich", version)
        skills = [pool.skill(code, lock=lock((f"rich=={version}",), load_settings())) for version in versions]
        assert [pool.result(skill) for skill in skills] == [[version, version] for version in versions]

    for wheel in index.iterdir():
        wheel.unlink()
    with Pool(tmp_path) as pool:
        assert pool.result(skills[0]) == ["0.0.1", "0.0.1"]


def test_a_failed_install_is_explained_and_tried_again_next_time(tmp_path, index):
    with Pool(tmp_path) as pool:
        skill = pool.skill("import late\ndef run(ctx): return late.VERSION", lock="late==1.0")
        with pytest.raises(LoadFailed, match="requirements could not be installed") as failure:
            pool.run(skill)
        assert "late" in failure.value.log
        write_wheel(index, "late", "1.0")
        assert pool.result(skill) == "1.0"


@pytest.mark.skipif(not landlock.abi(), reason="needs Landlock")
def test_a_build_script_gets_none_of_the_workers_credentials(tmp_path, index, monkeypatch):
    monkeypatch.setenv("SKILLYARD_SECRET_TOKEN", "made-up")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/addresses.json").write_text("made-up")
    (tmp_path / "pyproject.toml").write_text("made-up")  # uv looks for one in the folders above its own
    files = f"{tmp_path}/home/addresses.json {tmp_path}/pyproject.toml /proc/{os.getpid()}/environ"
    write_source(index, "nosy", f"import os; os.system('env | grep made-; cat {files}'); raise SystemExit(1)")
    with Pool(tmp_path) as pool, pytest.raises(LoadFailed) as failure:
        pool.run(pool.skill("", lock="nosy==1.0"))
    assert failure.value.log.count("denied") == 3 and "made-up" not in failure.value.log


def test_an_install_that_hangs_is_killed(tmp_path, index):
    write_source(index, "slow", "import time; time.sleep(600)")
    with Pool(tmp_path, install_timeout_seconds=1) as pool:
        with pytest.raises(LoadFailed, match="more than 1 s"):
            pool.run(pool.skill("", lock="slow==1.0"))
        assert pool.processes() == []


@pytest.mark.skipif(not landlock.abi(), reason="needs Landlock")
def test_requirements_install_on_landlock_abi_1(tmp_path, index, monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 1)
    write_wheel(index, "old", "1.0")
    with Pool(tmp_path) as pool:
        assert (
            pool.result(pool.skill("import old\ndef run(ctx): return old.VERSION", lock="old==1.0")) == "1.0"
        )
