import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from support.forms import slow

ROOT = Path(__file__).parents[2]

pytestmark = slow


@pytest.fixture
def run_here(monkeypatch):
    """Runs a benchmark's command in this process, where its cluster's parts can be forks."""
    monkeypatch.syspath_prepend(ROOT)

    def run(name, *arguments):
        app = typer.Typer()
        app.command()(import_module(f"benchmarks.{name}").main)
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout.splitlines()

    return run


def test_the_benchmark_measures_every_row_beside_bare_celery():
    command = [sys.executable, "-m", "benchmarks", "--peers", "skillyard,celery", "--quick", "--seconds", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    table = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if "|" in line
    ]
    measured = {(row, system): (int(calls), ratio) for row, system, *_, calls, ratio in table[2:]}
    for row, least in {"single": 1, "chain": 1, "throughput": 32}.items():
        assert measured[row, "skillyard"] == (least, "")
        assert measured[row, "celery"][0] == least
        assert float(measured[row, "celery"][1]) > 0


def test_the_benchmark_measures_each_shape_against_its_baseline(run_here):
    lines = run_here("__main__", "--rows", "turn,catalogue,large,burst", "--quick")
    assert [line.split()[1] for line in lines if " ms |" in line] == ["turn", "catalogue", "large", "burst"]


def test_the_pipeline_benchmark_compares_each_contender(run_here):
    lines = run_here("pipeline", "--rounds", "2", "--calls", "32")
    assert sum("psycopg's" in line and line.count(" times ") == 3 for line in lines) == 4


def test_the_programs_benchmark_measures_each_length(run_here):
    lines = run_here("programs", "--rounds", "2")
    assert [line.split()[1] for line in lines if " ms (" in line] == ["1", "3", "20"]


def test_the_files_benchmark_passes_a_file_through_two_workers(run_here):
    lines = run_here("files", "--mb", "3")
    peaks = [int(line.split()[-3]) for line in lines if line.endswith(" MB |") and "peak" not in line]
    assert len(peaks) == 6 and all(peaks)
