"""A next release to upgrade to, and a restart of every part into it while calls go on."""

import os
import runpy
import shutil
from pathlib import Path

from skillyard.stack.parts import Worker

ROOT = Path(__file__).parents[2]

# Every table and public view gains a column, so any query that counts on their shape will fail.
WIDEN_EVERYTHING = r"""
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'skillyard' LOOP
        EXECUTE 'ALTER TABLE skillyard.' || name || ' ADD trial_' || name || ' integer NOT NULL DEFAULT 7';
    END LOOP;
    FOR name IN SELECT viewname FROM pg_views WHERE schemaname = 'history' LOOP
        EXECUTE 'CREATE OR REPLACE VIEW history.' || name || ' AS SELECT *, 7 AS trial_' || name || ' FROM ('
            || rtrim(pg_get_viewdef('history.' || name), ';') || ') old';
    END LOOP;
END $$"""


def add_migration(folder, sql, *, oldest_revision=None):
    """Adds one to a copy of `migrations`, and gives its revision. By default it contracts nothing."""
    before = runpy.run_path(max(map(str, folder.glob("versions/[0-9]*.py"))))
    last, oldest_revision = before["revision"], oldest_revision or before["oldest_revision"]
    revision = f"{int(last) + 1:04}"
    (folder / "versions" / f"{revision}_trial.py").write_text(
        "from alembic import op\n"
        f"revision, down_revision, oldest_revision = {(revision, last, oldest_revision)}\n"
        f"def upgrade(): op.get_bind().exec_driver_sql({sql!r})\n"
    )
    return revision


class NextRelease:
    """A copy of the source in `folder`, with a trial migration, a new index on `calls` and the manifest key `trial`.

    A part or a command runs it when given `env`. `migrations` are the SQL of one migration each.
    """

    def __init__(self, folder, migrations=(WIDEN_EVERYTHING,)):
        for name in ("platform", "workers", "migrations"):
            shutil.copytree(ROOT / name, folder / name)
        self.migrations = folder / "migrations"
        *_, self.revision = [add_migration(self.migrations, sql) for sql in migrations]
        self.env = {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in ("platform", "workers"))}
        with (folder / "platform/skillyard/store/tables.py").open("a") as tables:
            tables.write('late_index("calls_trial", calls.c.skill, calls.c.created_at)\n')
        model, line = folder / "platform/skillyard/manifest/model.py", "class Manifest(Section):\n"
        model.write_text(model.read_text().replace(line, f"{line}    trial: bool = False\n"))

    def migrate(self, cluster):
        done = cluster.cli("migrate", env=self.env)
        assert done.returncode == 0, done.stderr

    def replace(self, part):
        """Drains a worker or an orchestrator, and starts it again from this release, at the same address."""
        part.terminate()
        assert part.wait(120) == 0, part.failure("did not drain")
        part.env |= self.env
        part.start()

    def roll_out(self, cluster, parts, between=lambda: None):
        """Migrates, and replaces `parts` one by one, workers first. `between` is called after each step."""
        self.migrate(cluster)
        between()
        for part in sorted(parts, key=lambda part: not isinstance(part, Worker)):
            self.replace(part)
            between()
