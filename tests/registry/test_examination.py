"""A draft is checked in a helper process, within a limit of time."""

import uuid

import pytest

from skillyard.auth.keys import Key
from skillyard.drafts import checks
from skillyard.errors import Invalid
from support.workflows import workflow

pytestmark = pytest.mark.anyio

AUTHOR = Key(uuid.uuid4(), "author", frozenset({"compose"}), None)


async def test_a_check_that_runs_out_of_time_is_that_workflows_problem(registry, monkeypatch):
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0.2)
    long = "+".join(f"q{number}" for number in range(390))
    slow = workflow("slow", f"- {{id: a, return: [&long '${{{long}}}', {', '.join(['*long'] * 900)}]}}")

    found = await checks.check_draft(registry.catalog, AUTHOR, slow)
    assert found.document["name"] == "slow"  # so the editor can still show it
    with pytest.raises(Invalid, match=r"could not be checked: it took more than 0\.2 s"):
        found.sound_manifest()

    quick = await checks.check_draft(registry.catalog, AUTHOR, workflow("quick", "- {id: a, return: 1}"))
    assert quick.sound_manifest().name == "quick"
