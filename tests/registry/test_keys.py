import asyncio

import pytest

from skillyard.auth.keys import CACHE_SECONDS, Keys, prefix_of, ungranted
from skillyard.errors import Forbidden, Invalid, NotFound, Unauthenticated, Unavailable

pytestmark = pytest.mark.anyio


@pytest.fixture
def keys(database):
    return Keys(database)


async def test_a_key_calls_with_every_action_by_default_and_an_admin_has_every_role(keys):
    plain = await keys.authenticate(await keys.create("客服", actor="ada"))
    assert (plain.caller, plain.roles, plain.actions) == ("客服", {"call"}, None)
    plain.require("approve", "call")
    with pytest.raises(Forbidden, match="role publish"):
        plain.require("publish")

    admin = await keys.authenticate(await keys.create("root", ["admin"], ["email.*"], actor="ada"))
    assert all(map(admin.has, ("call", "approve", "publish")))
    assert await keys.get(admin.id) == admin
    assert admin.actions == ("email.*",)


async def test_the_database_holds_no_key_but_says_who_made_and_revoked_it(keys, database):
    secret = await keys.create("bot", ["approve", "call"], ["a.*"], actor="ada")
    await keys.revoke(secret, actor="bob")

    stored = await database.fetch("SELECT api_keys::text FROM api_keys UNION SELECT audit::text FROM audit")
    hidden = secret.removeprefix(prefix_of(secret))
    assert hidden not in str(stored)
    assert hidden.encode().hex() not in str(stored)
    made, revoked = await database.fetch("SELECT * FROM history.audit ORDER BY id")
    assert (made["actor"], made["action"], made["subject"]) == ("ada", "create_key", "bot")
    assert (made["details"]["roles"], made["details"]["actions"]) == (["call", "approve"], ["a.*"])
    assert (revoked["actor"], revoked["details"]["prefix"]) == ("bob", prefix_of(secret))


async def test_only_the_whole_key_authenticates(keys):
    secret = await keys.create("bot", actor="ada")
    for wrong in ("", prefix_of(secret), secret[:-1], secret + "0", "\0\ud800"):
        with pytest.raises(Unauthenticated):
            await keys.authenticate(wrong)


async def test_one_key_is_revoked_by_prefix_or_id_and_all_of_a_callers_by_name(keys):
    first, second, third, _ = [await keys.create("bot", actor="ada") for _ in range(4)]
    other = await keys.create("other", actor="ada")
    assert len(await keys.revoke(prefix_of(first), actor="ada")) == 1
    assert len(await keys.revoke(str((await keys.authenticate(second)).id), actor="ada")) == 1
    assert (await keys.authenticate(third)).caller == "bot"
    assert len(await keys.revoke("bot", actor="ada")) == 2

    with pytest.raises(NotFound, match="No active key"):
        await keys.revoke("bot", actor="ada")
    assert [row["prefix"] for row in await keys.list() if not row["revoked_at"]] == [prefix_of(other)]


async def test_a_revocation_reaches_another_process_once_its_cache_has_aged(keys, database):
    secret = await keys.create("bot", actor="ada")
    elsewhere = Keys(database)
    key = await elsewhere.authenticate(secret)
    assert await elsewhere.get(key.id)
    await keys.revoke("bot", actor="ada")

    await asyncio.sleep(CACHE_SECONDS)
    assert await elsewhere.get(key.id) is None
    with pytest.raises(Unauthenticated):
        await elsewhere.authenticate(secret)


async def test_calls_that_arrive_together_share_one_reading_of_their_key_but_not_a_past_failure(
    keys, database, monkeypatch
):
    secret, fetch, asked = await keys.create("bot", actor="ada"), database.fetch, []

    async def fail_at_first(*query):
        asked.append(query)
        if len(asked) == 1:
            raise Unavailable("Postgres is away.")
        return await fetch(*query)

    monkeypatch.setattr(database, "fetch", fail_at_first)
    monkeypatch.setattr("skillyard.auth.keys.CACHE_SECONDS", 600)
    with pytest.raises(Unavailable):
        await keys.authenticate(secret)
    leaver, *others = (asyncio.create_task(keys.authenticate(secret)) for _ in range(20))
    await asyncio.sleep(0)
    leaver.cancel()
    assert {key.caller for key in await asyncio.gather(*others)} == {"bot"}
    assert len(asked) == 2


async def test_a_key_that_would_not_be_what_was_meant_is_refused(keys):
    for arguments, cause in [
        (("",), "1 to 100"),
        (("two\nlines",), "printable"),
        (("sky_bot",), "cannot start with"),
        (("bot", ["call,approve"]), "no role 'call,approve'"),
        (("bot", None, ["email.*, calendar.*"]), "Name each by itself"),
        (("bot", None, []), "leave it out to grant every action"),
    ]:
        with pytest.raises(Invalid, match=cause):
            await keys.create(*arguments, actor="ada")
    assert await keys.list() == []


def test_globs_grant_whole_actions_by_case():
    actions = ["email.send", "emailer.send", "Email.read", "calendar.create"]
    assert ungranted(actions, None) == []
    assert ungranted(actions, []) == sorted(actions)
    assert ungranted(actions, ["email.*", "calendar"]) == ["Email.read", "calendar.create", "emailer.send"]
