import io
import os
import shutil
import stat
import subprocess
import zipfile

import pytest

from skillyard.common.settings import MIB, Settings
from skillyard.errors import Invalid, TooLarge
from skillyard.manifest import bundle
from skillyard.manifest.model import Manifest
from skillyard.packs import load_builds
from support.skills import write_skill

RUN = "def run(ctx): ..."


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def paths(folder, **settings):
    [build] = load_builds(folder, Settings(**settings))
    return bundle.inspect(build.bundle, MIB)


def test_secrets_environments_and_caches_stay_out(tmp_path):
    skill = write_skill(tmp_path, "a", RUN)
    left_out = [
        ".env",
        "data/.env.local",
        ".skillyard/k",
        "state/addresses.json",
        ".git/config",
        ".venv/x.py",
    ]
    left_out += ["py311/pyvenv.cfg", "py311/x.py", "__pycache__/run.pyc", ".mypy_cache/x", ".DS_Store"]
    write(skill, dict.fromkeys([*left_out, "data/城市.csv"], ""))
    os.mkfifo(skill / "pipe")
    assert paths(skill, home=skill / "state") == ["data/城市.csv", "run.py"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is the reference")
def test_what_is_left_out_is_what_git_ignores(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    skill = write_skill(tmp_path / "skills", "a", RUN)
    write(tmp_path, {".gitignore": "*.pem\r\n/top.txt\nout/\n*.log\n", "skills/.gitignore": "a/notes.md\n"})
    write(tmp_path, {".git/info/exclude": "mine.*\n"})
    write(skill, {".gitignore": "!public.pem\ndata/*\n!data/keep.csv\n!out/back.txt\n!logs/\nbroken\\\n"})
    names = "key.pem public.pem top.txt out/back.txt notes.md mine.txt data/a data/keep.csv x/out logs/a.log"
    write(skill, dict.fromkeys(names.split(), ""))
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=skill, text=True)
    assert set(paths(skill)) == set(listed.split()) - {".gitignore", "skill.yaml"}
    assert "public.pem" in paths(skill)


def test_a_pack_installed_in_an_ignored_environment_is_whole(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": ".venv\nlib/\n*.txt\n", ".venv/.gitignore": "*"})
    pack = tmp_path / ".venv/lib/python3.11/site-packages/skillyard/_shipped/skills/pack"
    write_skill(pack, "a", RUN)
    write(pack, {"lib/shared.py": "", "a/sample.txt": ""})
    assert paths(pack) == ["lib/shared.py", "run.py", "sample.txt"]


def test_an_ignored_folder_given_by_name_is_read_and_its_secrets_still_stay_out(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/\n*.pem\n", "scratch/a/key.pem": ""})
    assert paths(write_skill(tmp_path / "scratch", "a", RUN)) == ["run.py"]


def test_an_ignored_library_or_entry_is_reported_before_it_is_missed(tmp_path):
    write_skill(tmp_path, "a", "import shared\n" + RUN)
    write(tmp_path, {".gitignore": "lib/", "lib/shared.py": ""})
    with pytest.raises(Invalid, match="lib/, which is git-ignored"):
        paths(tmp_path)
    write(tmp_path, {".gitignore": "run.py"})
    with pytest.raises(Invalid, match=r"run\.py is left out"):
        paths(tmp_path)


@pytest.mark.parametrize("target", ["../outside.txt", "..", ".env", "nowhere", "link"])
def test_a_link_cannot_bring_in_what_is_not_in_the_bundle(tmp_path, target):
    skill = write_skill(tmp_path, "a", RUN)
    write(tmp_path, {"outside.txt": "", "a/.env": ""})
    (skill / "link").symlink_to(target)
    with pytest.raises(Invalid, match="a/link:1: is a link"):
        paths(skill)


def test_a_link_inside_the_skill_becomes_a_copy(tmp_path):
    skill = write_skill(tmp_path, "a", RUN)
    write(skill, {"v2/data.csv": "", "v2/.env": ""})
    (skill / "latest").symlink_to("v2")
    assert paths(skill) == ["latest/data.csv", "run.py", "v2/data.csv"]


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    skill = write_skill(tmp_path, "a", RUN)
    with (skill / "model.bin").open("wb") as file:
        file.truncate(1024 * 1024 * MIB)
    with pytest.raises(Invalid, match=r"33,554,432 bytes \(model\.bin"):
        paths(skill)


def test_a_skill_is_the_same_build_alone_in_its_pack_or_copied_elsewhere(tmp_path):
    write_skill(tmp_path / "pack", "a", RUN)
    write(tmp_path / "pack", {"lib/shared.py": ""})
    elsewhere = shutil.copytree(tmp_path / "pack", tmp_path / "elsewhere")
    os.utime(elsewhere / "a/run.py", (0, 0))
    (elsewhere / "a/run.py").chmod(0o700)
    places = (tmp_path / "pack", tmp_path / "pack/a", tmp_path / "pack/a/skill.yaml", elsewhere)
    digests = {load_builds(place, Settings())[0].digest for place in places}
    assert len(digests) == 1
    write(elsewhere, {"lib/shared.py": "changed = True"})
    assert load_builds(elsewhere, Settings())[0].digest not in digests


def test_the_digest_of_given_files_never_changes():
    packed = bundle.pack({"run.py": b"pass\n", "lib/é.py": b""})
    assert bundle.digest(packed) == "26ff7deb4fc1bc3e21a58b21048e059a128a036620ed4e886cfe4af76769fd53"


def test_unpacking_gives_the_files_back_with_scripts_executable(tmp_path):
    bundle.unpack(bundle.pack({"bin/tool": b"#!/bin/sh\n", "data": b"\0\r\n"}), tmp_path, MIB)
    assert (tmp_path / "data").read_bytes() == b"\0\r\n"
    assert [bool((tmp_path / name).stat().st_mode & 0o100) for name in ("bin/tool", "data")] == [True, False]


def archive(*names, mode=stat.S_IFREG, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name in names:
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            file.writestr(member, b"0" * 1000, compression)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "unsafe",
    [
        archive("fine", "../out"),
        archive("fine", "a/../../out"),
        archive("fine", "..\\out"),
        archive("fine", "fine/below"),
        archive("link", mode=stat.S_IFLNK),
        archive("bomb", compression=zipfile.ZIP_DEFLATED),
        archive("fine").replace(b"0000", b"1111", 1),
        b"not an archive",
    ],
    ids=range(8),
)
def test_an_unsafe_bundle_writes_nothing(tmp_path, unsafe):
    with pytest.raises(Invalid):
        bundle.unpack(unsafe, tmp_path / "inner", MIB)
    assert list(tmp_path.iterdir()) == []


def test_an_absolute_path_and_a_bundle_past_the_limit_are_refused(tmp_path):
    with pytest.raises(Invalid, match="not a plain path"):
        bundle.inspect(archive(str(tmp_path / "out")), MIB)
    with pytest.raises(TooLarge):
        bundle.inspect(archive("fine"), 1000)


def test_unpacking_follows_no_link_that_is_already_there(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/sub").symlink_to(tmp_path)
    with pytest.raises(Invalid, match="link"):
        bundle.unpack(archive("sub/out"), tmp_path / "inner", MIB)
    assert not (tmp_path / "out").exists()


def test_a_new_manifest_key_leaves_published_digests_as_they_were():
    written = {"name": "a", "version": "1.0.0", "description": "Does a.", "input_schema": {"type": "object"}}
    execute = {"memory_mb": 64, "network": False, "read_paths": ["/srv"], "entry": "a.py"}
    build = bundle.Build(Manifest.model_validate(written | {"execute": execute}), b"files")
    assert build.digest == "07e04b8d7f49652a5edaec01a641f625301d22fb3f1afeac0ce3f2d93199c92e"
