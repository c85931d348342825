import pytest

from skillyard.errors import Conflict, Invalid, NotFound
from support.registry import build

pytestmark = pytest.mark.anyio


async def publish_each(registry, *labels):
    for label in labels:
        await registry.publish(label)


async def test_a_rollback_moves_new_sessions_only_and_goes_further_back_each_time(registry):
    await publish_each(registry, "a@1.0.0", "a@2.0.0", "a@3.0.0")
    opened = await registry.pin()
    for expected in ("2.0.0", "1.0.0"):
        await registry.rollback("a")
        assert (await registry.version("a"), await registry.version("a", opened)) == (expected, "3.0.0")
    with pytest.raises(Conflict, match=r"no version to go back to.*disable a"):
        await registry.rollback("a")


async def test_a_rollout_after_a_plain_publish_splits_with_the_version_before(registry):
    await publish_each(registry, "a@1.0.0", "a@1.1.0", "a@2.0.0")
    await registry.rollout("a", "2.0.0", 25)
    new, old = await registry.sessions_on("a", "2.0.0"), await registry.sessions_on("a", "1.1.0")
    assert 70 <= len(new) <= 130
    assert len(new | old) == 400


async def test_raising_the_share_keeps_the_sessions_already_in(registry):
    await registry.publish("a@1.0.0")
    (published,) = await registry.publish("a@2.0.0", percent=0)
    assert published.standing == "candidate"
    before = await registry.sessions_on("a", "2.0.0")
    assert before == set()
    for percent in (10, 50, 99, 100):
        await registry.rollout("a", "2.0.0", percent)
        now = await registry.sessions_on("a", "2.0.0")
        assert now > before
        before = now
    assert len(before) == 400


async def test_each_skill_draws_its_own_share_and_nested_calls_follow_it(registry):
    await registry.publish("a", "b", build("top", "a"))
    await registry.publish("a@2.0.0", "b@2.0.0", "brand_new", percent=50)
    on_new = await registry.sessions_on("a", "2.0.0")
    assert on_new != await registry.sessions_on("b", "2.0.0")
    assert len(await registry.sessions_on("brand_new", "1.0.0")) == 400
    for number in range(20):
        pin = await registry.pin(f"session-{number}")
        assert await registry.reach("top", pin) == ["a@2.0.0" if pin.seed in on_new else "a@1.0.0"]


async def test_a_fix_to_the_live_line_leaves_a_rollout_going_and_a_rollback_ends_it(registry):
    await registry.publish("a@1.0.0")
    await registry.publish("a@2.0.0", percent=30)
    trying = await registry.sessions_on("a", "2.0.0")
    await registry.publish("a@1.0.1")
    assert await registry.sessions_on("a", "2.0.0") == trying
    with pytest.raises(Conflict, match="being rolled out"):
        await registry.rollout("a", "1.0.1", 50)
    await registry.rollback("a")
    assert len(await registry.sessions_on("a", "1.0.1")) == 400


async def test_a_rolled_back_version_serves_no_range_until_it_is_rolled_out_again(registry):
    await registry.publish("a@1.0.0", build("top", "a@^1"))
    await registry.publish("a@1.1.0")
    await registry.rollback("a")
    await registry.publish("a@2.0.0")
    assert await registry.reach("top") == ["a@1.0.0"]
    await registry.rollout("a", "1.1.0", 0)
    assert await registry.reach("top") == ["a@1.1.0"]


async def test_a_rollback_that_would_strand_a_parent_waits_for_the_parents(registry):
    await registry.publish("child", build("parent", "child@^1"))
    await registry.publish("child@2.0.0", build("parent@2.0.0", "child@^2"))
    with pytest.raises(Conflict, match=r"parent@2\.0\.0 uses child@\^2"):
        await registry.rollback("child")
    await registry.rollback("parent")
    await registry.rollback("child")
    assert await registry.reach("parent") == ["child@1.0.0"]


async def test_going_back_cannot_make_a_cycle(registry):
    await registry.publish(build("a", "b"), "b")
    await registry.publish("a@2.0.0", build("b@2.0.0", "a"))
    for change in (
        registry.rollback("a"),
        registry.rollout("a", "2.0.0", 50),
        registry.rollout("a", "1.0.0", 1),
    ):
        with pytest.raises(Conflict, match="a -> b -> a"):
            await change
    assert await registry.revision() == 2


async def test_two_candidates_cannot_make_a_cycle_between_them(registry):
    await registry.publish("a", "b")
    await registry.publish(build("a@2.0.0", "b"), percent=5)
    with pytest.raises(Invalid, match="cycle"):
        await registry.publish(build("b@2.0.0", "a"), percent=5)


async def test_disabling_overrides_every_pin_and_survives_a_publish(registry):
    await registry.publish("a", build("top", "a"))
    opened = await registry.pin(a="1.0.0")
    top = (await registry.catalog.resolve("top", opened)).skill
    await registry.disable("a")
    await registry.publish("a@2.0.0")

    assert await registry.version("a") == "skill_disabled"
    assert await registry.version("a", opened) == "skill_disabled"
    assert await registry.version("a", opened, parent=top) == "skill_disabled"
    assert registry.catalog.names(opened) == ["top"]
    await registry.disable("a", False)
    assert (await registry.version("a"), await registry.version("a", opened)) == ("2.0.0", "1.0.0")


async def test_a_retired_skill_is_gone_for_new_sessions_until_it_is_brought_back(registry):
    await registry.publish("a", build("top", "a"))
    opened = await registry.pin()
    with pytest.raises(Conflict, match=r"top@1\.0\.0 uses a"):
        await registry.retire("a")
    await registry.retire("top")
    await registry.retire("a")

    assert await registry.version("a") == "unknown_skill"
    assert await registry.version("a", version="1.0.0") == "unknown_skill"
    assert await registry.reach("top", opened) == ["a@1.0.0"]
    assert (await registry.publish("a"))[0].standing == "retired"
    with pytest.raises(Invalid, match="no version"):
        await registry.catalog.check_pins(await registry.pin(a="1.0.0"))
    with pytest.raises(Conflict, match="uses a, which is not published or is retired"):
        await registry.rollout("top", "1.0.0", 100)
    await registry.rollout("a", "1.0.0", 100)
    assert await registry.version("a") == "1.0.0"


async def test_each_change_is_one_audited_revision_and_repeating_it_is_none(registry):
    await registry.publish("a", "b")
    await registry.publish("a@2.0.0")
    for change in (
        lambda: registry.rollout("a", "2.0.0", 10),
        lambda: registry.disable("a"),
        lambda: registry.disable("a", False),
        lambda: registry.retire("b"),
    ):
        assert (await change(), await change()) == (True, False)
    await registry.rollback("a")

    rows = await registry.database.fetch("SELECT * FROM history.audit ORDER BY id")
    assert [(row["revision"], row["action"], row["subject"]) for row in rows] == [
        (1, "publish", "a"),
        (1, "publish", "b"),
        (2, "publish", "a"),
        (3, "rollout", "a"),
        (4, "disable", "a"),
        (5, "enable", "a"),
        (6, "retire", "b"),
        (7, "rollback", "a"),
    ]
    assert {row["actor"] for row in rows} == {"ada"}
    assert rows[3]["details"]["after"] == {"live": "1.0.0", "candidate": "2.0.0", "percent": 10}


async def test_a_change_that_makes_no_sense_says_why(registry):
    await registry.publish("a")
    for change, error, cause in [
        (registry.disable("gho\0st"), NotFound, "no skill named"),
        (registry.rollback("ghost"), NotFound, "no skill named 'ghost'"),
        (registry.rollout("a", "9.0.0", 10), NotFound, "no version '9.0.0'"),
        (registry.rollout("a", "1.0.0", 10), Conflict, "the other 90%"),
        (registry.rollout("a", "1.0.0", 101), Invalid, "0 to 100"),
    ]:
        with pytest.raises(error, match=cause):
            await change
