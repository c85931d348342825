import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from skillyard.errors import SkillyardError
from skillyard.stack import supervision
from skillyard.stack.home import StackHome
from skillyard.testing.cluster import wait_until


def seen_by_git(folder):
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=folder).split()


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_or_empty_home_is_private_and_hidden_from_git(tmp_path, exists):
    home = StackHome(tmp_path / "home")
    if exists:
        home.path.mkdir(mode=0o755)
    home.prepare()
    home.announce({"api_key": "secret"})

    assert stat.S_IMODE(home.path.stat().st_mode) == 0o700
    assert stat.S_IMODE((home.path / "addresses.json").stat().st_mode) == 0o600
    assert seen_by_git(tmp_path) == []


def test_a_project_folder_given_as_the_home_keeps_its_mode_and_its_files_stay_in_git(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / ".gitignore").write_text("*.tmp")
    (tmp_path / "app.py").touch()
    (tmp_path / "junk.tmp").touch()
    home = StackHome(tmp_path)
    home.prepare()
    home.announce({"api_key": "secret"})
    home.flower_password()

    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert seen_by_git(tmp_path) == [b".gitignore", b"app.py"]


def test_a_file_given_as_the_home_gets_a_clear_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SkillyardError, match="Name a folder of your own with --home"):
        StackHome(tmp_path / "file").prepare()


def test_the_addresses_of_a_starting_stack_are_given_once_it_is_ready(tmp_path):
    home = StackHome(tmp_path)
    with ThreadPoolExecutor() as threads, home.occupy() as starting:
        home.announce({"url": "here"})
        asked = threads.submit(home.running_addresses)
        with pytest.raises(TimeoutError):
            asked.result(0.2)
        starting.close()
        assert asked.result() == {"url": "here"}


def test_a_full_log_is_set_aside_and_its_writer_and_reader_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "MAX_LOG_BYTES", 10)
    log, shown = tmp_path / "worker.log", []
    with log.open("ab", buffering=0) as writer, supervision.follow({log: 0}, shown.append):
        writer.write(b"more than ten bytes\n")
        wait_until(lambda: shown)
        supervision.rotate(log)
        writer.write(b"next\n")

    assert shown == ["worker | more than ten bytes", "worker | next"]
    assert (tmp_path / "worker.log.1").read_text() == "more than ten bytes\n"
    assert log.read_text() == "next\n"
