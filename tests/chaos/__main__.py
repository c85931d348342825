"""The long chaos run: `make chaos`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from chaos.checker import CHECKS, breaches
from chaos.run import run_chaos

options = argparse.ArgumentParser("make chaos ARGS=", description=__doc__)
options.add_argument("--seed", type=int, default=1)
options.add_argument("--calls", type=int, default=10_000, help="at least this many (10,000)")
options.add_argument("--faults", type=int, default=50, help="at least this many (50)")
given = options.parse_args()

folder = Path(tempfile.mkdtemp(prefix="skillyard-chaos-"))
print(f"Seed {given.seed}, at least {given.calls:,} calls and {given.faults} faults, in {folder}", flush=True)
run = run_chaos(folder, **vars(given))
for name, figure in run.figures().items():
    print(f"{name:<42}{figure:>8,}")

found = breaches(run)
print()
for name in (check.__name__ for check in CHECKS):
    print(f"{name.replace('_', ' '):<42}{'BROKEN' if name in found else 'kept':>8}")
    for line in found.get(name, [])[:10]:
        print(f"  {line}")
if found:
    sys.exit(f"The logs, the ledger and the database's files are kept in {folder}.")
shutil.rmtree(folder)
