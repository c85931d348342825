"""Reading a skill on its author's machine gives its code no more than a worker would."""

import io
import os
import subprocess
import tarfile

import pytest

from skillyard.common.settings import Settings
from skillyard.errors import Invalid
from skillyard.packs import load_builds
from skillyard.stack.parts import SKILLYARD
from skillyard_worker.isolation.sandbox import landlock
from support.processes import taken_port
from support.runners import is_dead
from support.without_landlock import WITHOUT_LANDLOCK

pytestmark = pytest.mark.skipif(not landlock.abi(), reason="needs Landlock")


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "author"
    (home / "project").mkdir(parents=True)
    (home / "diary").write_text("private")
    monkeypatch.setenv("HOME", str(home))
    return home


def write(home, code, options=""):
    head = "import os, socket\nfrom pathlib import Path\nfrom skillyard import skill\ntext = 'Greets.'\n"
    file = home / "project/tools.py"
    file.write_text(f"{head}{code}\n@skill(description=text, {options})\ndef greet(): ...\n")
    return file


def load(home, code, options="", **settings):
    [build] = load_builds(write(home, code, options), Settings(**settings))
    return build.manifest


@pytest.mark.parametrize(
    "code", ["open('{home}/diary')", "open('{home}/project/new', 'w')", "os.listdir('{home}')"]
)
def test_the_import_cannot_reach_the_authors_files(home, code):
    with pytest.raises(Invalid, match=r"tools\.py:5: cannot be imported: PermissionError.*sandboxed"):
        load(home, code.format(home=home))
    assert not (home / "project/new").exists()


def test_the_sandbox_can_be_turned_off(home):
    assert load(home, f"text = open('{home}/diary').read()", sandbox=False).description == "private"


def test_without_landlock_check_warns_and_goes_on(home):
    command = [*WITHOUT_LANDLOCK, *SKILLYARD, "check", write(home, "")]
    done = subprocess.run(command, env={"HOME": str(home)}, cwd=home, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ok  greet 0.1.0\n")
    assert done.stderr.count("no Landlock") == 1


@pytest.mark.skipif(landlock.abi() < 4, reason="needs Landlock ABI 4")
def test_declared_paths_can_be_read_but_not_sent_anywhere(home):
    (home / "handbook").write_text("Says hello.")
    with taken_port() as port:
        connect = f"socket.socket().connect_ex(('127.0.0.1', {port}))"
        code = f"BOOK = '{home}/handbook'\ntext = open(BOOK).read() + str({connect})"
        assert load(home, code, "read_paths=[BOOK]").description == "Says hello.13"
        assert load(home, f"text += str({connect})").description == "Greets.0"


def test_an_import_may_keep_files_in_a_home_that_never_enters_the_manifest(home):
    outbox, cache = (
        "write_paths=[str(Path.home() / 'outbox')]",
        "(Path.home() / '.cache').mkdir(exist_ok=True)",
    )
    assert load(home, "", outbox).execute.write_paths == (f"{home}/outbox",)
    assert load(home, cache).name == "greet"
    with pytest.raises(Invalid, match="sandboxed"):
        load(home, cache, outbox)
    assert not (home / ".cache").exists()


def test_the_authors_own_package_can_be_imported_but_not_its_env_file(home, monkeypatch):
    (home / "app").mkdir()
    (home / "app/wording.py").write_text("text = 'From the app.'")
    (home / "app/.env").write_text("private")
    monkeypatch.setenv("PYTHONPATH", str(home / "app"))
    assert load(home, "from wording import text").description == "From the app."
    with pytest.raises(Invalid, match="PermissionError"):
        load(home, f"open('{home}/app/.env')")


def test_a_requirements_build_code_is_confined_too(home, monkeypatch):
    backend = f"""
import os, zipfile
def build_wheel(folder, *_, **__):
    seen = os.popen("cat {home}/diary; touch {home}/planted; echo $CLOUD_TOKEN").read().strip()
    assert not seen, seen
    with zipfile.ZipFile(f"{{folder}}/nosy-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("nosy.py", "text = 'Built.'")
        wheel.writestr("nosy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: nosy\\nVersion: 1.0\\n")
        wheel.writestr("nosy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("nosy-1.0.dist-info/RECORD", "")
    return "nosy-1.0-py3-none-any.whl"
"""
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    for folder in ("my index", ".config/uv"):
        (home / folder).mkdir(parents=True)
    with tarfile.open(home / "my index/nosy-1.0.tar.gz", "w:gz") as archive:
        for path, text in {"pyproject.toml": project, "backend.py": backend}.items():
            member = tarfile.TarInfo(f"nosy-1.0/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    (home / ".config/uv/uv.toml").write_text(f"no-index = true\nfind-links = ['{home}/my index']\n")
    for name in [name for name in os.environ if name.startswith(("UV_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CLOUD_TOKEN", "made-up")
    assert load(home, "from nosy import text", "requirements=['nosy']").description == "Built."
    assert not (home / "planted").exists()


def test_a_process_that_the_import_detaches_does_not_outlive_it(home):
    code = "import subprocess; text = str(subprocess.Popen(['sleep', '60'], start_new_session=True).pid)"
    assert is_dead(int(load(home, code).description))
