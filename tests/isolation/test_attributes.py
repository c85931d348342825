"""What Landlock has no rule for. Every file and process here is the test's own."""

import os
import resource
import subprocess

import pytest

from skillyard_worker.isolation.sandbox import landlock, seccomp
from support.runners import Pool

pytestmark = pytest.mark.skipif(
    not (landlock.abi() and seccomp.is_available()), reason="needs Landlock and seccomp notifications"
)

EVALUATE = "def run(ctx, code, path=None): return eval(code)"
CHANGES = [
    "os.chmod(path, 0o777)",
    "os.chmod(os.open(path, os.O_RDONLY), 0o777)",
    "os.chmod(os.path.basename(path), 0o777, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
    "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o777)",
    "os.symlink(path, 'link') or os.chmod('link', 0o777)",
    "os.chown(path, -1, os.getgid())",
    "os.utime(path, (1, 2))",
    "os.utime(os.open(path, os.O_RDONLY))",
    "os.setxattr(path, 'user.note', b'x')",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def skill(pool, folders):
    return pool.skill(EVALUATE, read_paths=[folders[0]], write_paths=[folders[1]])


@pytest.mark.parametrize("code", CHANGES)
def test_a_files_attributes_change_only_where_the_skill_may_write(pool, skill, folders, code):
    readable, writable = (folder / "file" for folder in folders)
    for file in (readable, writable):
        file.write_text("content")
    before = readable.stat().st_ctime_ns, writable.stat().st_ctime_ns
    assert pool.run(skill, {"code": code, "path": str(readable)}).exception_type == "PermissionError"
    pool.result(skill, {"code": code, "path": str(writable)})
    assert readable.stat().st_ctime_ns == before[0] and writable.stat().st_ctime_ns != before[1]


def test_programs_that_preserve_attributes_work(pool, skill):
    script = """set -e; mkdir a b; echo x >a/f; chmod 751 a/f; touch -d @86400 a/f; ln -s /etc/passwd a/link
        touch -h -d @60 a/link; tar cf - a | tar xpf - -C b; cp -a b/a c; stat -c '%a %Y' c/f c/link"""
    assert pool.result(skill, {"code": "subprocess.getoutput(path)", "path": script}) == "751 86400\n777 60"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("os.chmod('absent', 0o600)", "FileNotFoundError"),
        ("os.chmod('', 0o600)", "FileNotFoundError"),
        ("open('f', 'w').close() or os.chmod('f', 0o4755)", "PermissionError"),
        ("open('f', 'w').close() or os.chown('f', os.getuid() + 1, -1)", "PermissionError"),
    ],
)
def test_a_change_made_for_a_skill_has_no_more_rights_than_the_skill(pool, skill, code, error):
    assert pool.run(skill, {"code": code}).exception_type == error


def test_limits_and_priorities_can_be_set_only_on_its_own_processes(pool, skill):
    limit = f"__import__('resource').prlimit(PID, {resource.RLIMIT_NOFILE}, (50, 50))"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for code in (limit, "os.setpriority(os.PRIO_PROCESS, PID, 19)"):
            report = pool.run(skill, {"code": code.replace("PID", str(other.pid))})
            assert report.exception_type == "PermissionError"
            pool.result(skill, {"code": code.replace("PID", "subprocess.Popen(['sleep', '9']).pid")})
        assert resource.prlimit(other.pid, resource.RLIMIT_NOFILE) != (50, 50)


def test_files_move_between_writable_folders_on_abi_1(tmp_path, folders, monkeypatch):
    """A ruleset that names only ABI 1's rights behaves as that kernel's does."""
    monkeypatch.setattr(landlock, "abi", lambda: 1)
    (folders[0] / "kept").write_text("content")
    with Pool(tmp_path) as pool:
        skill = pool.skill(EVALUATE, read_paths=[folders[0]], write_paths=[folders[1]])
        code = (
            "os.makedirs('a/b'), open('f', 'w').write('x'), os.link('f', 'a/b/f'), os.replace('a/b/', path)"
        )
        pool.result(skill, {"code": code, "path": str(folders[1] / "moved")})
        for code in ("os.rename(path, 'f')", "os.link(path, 'f')", "os.rename('.', path + '2')"):
            assert pool.run(skill, {"code": code, "path": str(folders[0] / "kept")}).kind == "exception"
    assert (folders[1] / "moved/f").read_text() == "x" and os.stat(folders[0] / "kept").st_nlink == 1
