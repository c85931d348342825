"""The plugin in a project of someone else's."""

import re
import subprocess
import sys
from pathlib import Path

from support.forms import slow

MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "testing.md"


def run_pytest(project):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:langsmith_plugin"],
        cwd=project,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_is_found_by_pytest_and_loads_nothing_until_a_fixture_is_used(tmp_path):
    test = """
import sys

def test_light():
    loaded = {name for name in sys.modules if name.startswith(("skillyard", "pydantic", "psycopg", "celery"))}
    assert loaded == {"skillyard", "skillyard.errors", "skillyard.testing", "skillyard.testing.plugin"}
"""
    (tmp_path / "test_light.py").write_text(test)
    assert "1 passed" in run_pytest(tmp_path)


@slow
def test_the_manuals_examples_pass(tmp_path):
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code, encoding="utf-8")
    assert "4 passed" in run_pytest(tmp_path)
