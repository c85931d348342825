"""On a kernel without Landlock, nothing runs skills unconfined unless it is told to."""

import subprocess
import sys
from pathlib import Path

import pytest

from skillyard.stack.parts import SKILLYARD
from support.forms import by_form, slow
from support.without_landlock import WITHOUT_LANDLOCK

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "command", ["worker", "up", *by_form(short=[], long=["serve --skills .", "demo --keep"])]
)
def test_what_would_run_anyones_skills_refuses_to_start(command, tmp_path):
    done = subprocess.run(
        [*WITHOUT_LANDLOCK, *SKILLYARD, *command.split()],
        cwd=tmp_path,
        env={},
        capture_output=True,
        text=True,
    )
    [message] = done.stderr.splitlines()
    assert done.returncode == 1
    assert message.startswith("error: This machine has no Landlock") and "SKILLYARD_SANDBOX=false" in message
    assert list(tmp_path.iterdir()) == []


@slow
def test_the_sandboxs_tests_skip_with_the_reason():
    tests = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "tests/isolation/test_sandbox.py"]
    done = subprocess.run([*WITHOUT_LANDLOCK, *tests], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "SKIPPED" in done.stdout and "needs Landlock" in done.stdout
