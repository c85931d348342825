import asyncio
import io
import zipfile
from dataclasses import replace

import pytest

from skillyard.common.settings import Settings
from skillyard.errors import Conflict, Invalid, TooLarge
from skillyard.manifest.bundle import pack
from skillyard.registry.graph import check_manifests
from skillyard.store.database import Database
from support.registry import Registry, build, takes

pytestmark = pytest.mark.anyio

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
LOCK = "tzdata==2025.2 ; sys_platform == 'win32' \\\n    --hash=sha256:0a \\\n    --hash=sha256:1b\n"
CACHE = {"fresh_seconds": 60}


async def test_a_version_comes_back_exactly_as_it_was_published(registry):
    schema = takes(z={"const": "纪要\0😀"}, a={"maximum": 10**30 + 1})
    sent = build("a", input_schema=schema, owner="团队", lock=LOCK)
    await registry.publish(sent)

    skill = (await registry.catalog.resolve("a", await registry.pin())).skill
    assert (skill.manifest, skill.lock) == (sent.manifest, sent.lock)
    assert list(skill.manifest.input_schema["properties"]) == ["z", "a"]
    assert await registry.catalog.bundle(skill.bundle_digest) == sent.bundle
    assert await registry.database.fetch(
        "SELECT skill, digest, owner, published_by FROM history.skill_versions"
    ) == [{"skill": "a", "digest": sent.digest, "owner": "团队", "published_by": "ada"}]


async def test_the_same_content_again_makes_no_revision_and_undoes_no_rollback(registry):
    await registry.publish("a@1.0.0")
    await registry.publish("a@1.1.0")
    await registry.rollback("a")

    (again,) = await registry.publish("a@1.1.0")
    assert (again.changed, again.standing) == (False, "rolled_back")
    assert (await registry.revision(), await registry.version("a")) == (3, "1.0.0")


@pytest.mark.parametrize("change", [{"code": "def run(ctx): return 2"}, {"description": "Other words."}])
async def test_other_content_under_a_published_version_is_refused(registry, change):
    await registry.publish("a")
    with pytest.raises(Conflict, match=r"a@1\.0\.0 is already published with other content"):
        await registry.publish("b", build("a", **change))
    assert await registry.version("b") == "unknown_skill"


async def test_a_refused_publish_leaves_nothing_behind(registry):
    with pytest.raises(Invalid, match=r"b@1\.0\.0 uses ghost, which is not published"):
        await registry.publish("a", build("b", "ghost"))
    for table in ("revisions", "skills", "skill_versions", "bundles", "releases", "dependencies", "audit"):
        assert await registry.database.fetch(f"SELECT 1 FROM {table}") == []


async def test_a_range_that_no_version_fits_is_refused(registry):
    with pytest.raises(Invalid, match=r"uses a@\^2, but no version"):
        await registry.publish("a", build("b", "a@^2"))


async def test_a_cycle_is_refused_with_its_path_in_calling_order(registry):
    await registry.publish(build("a", "b"), build("b", "c"), "c")
    with pytest.raises(Invalid, match="a -> b -> c -> a"):
        await registry.publish(build("c@1.1.0", "a"))
    with pytest.raises(Invalid, match="d -> d"):
        await registry.publish(build("d", "d"))


async def test_two_publishes_at_once_cannot_make_a_cycle(registry, database_url):
    async with Database(database_url) as elsewhere:
        for number in range(5):
            a, b = f"a{number}", f"b{number}"
            await registry.publish(a, b)
            outcomes = await asyncio.gather(
                registry.publish(build(f"{a}@1.1.0", b)),
                Registry(elsewhere).publish(build(f"{b}@1.1.0", a)),
                return_exceptions=True,
            )
            (refusal,) = (outcome for outcome in outcomes if isinstance(outcome, Exception))
            assert "cycle" in str(refusal)
    assert await registry.revision() == 10


async def test_a_once_skill_may_ask_for_approval_but_not_reach_one(registry):
    await registry.publish(build("pay", effects="once", approval=True), build("middle", "pay"))
    with pytest.raises(Invalid, match=r"top -> middle -> pay.*`effects: none`"):
        await registry.publish(build("top", "middle", effects="once"))


@pytest.mark.parametrize(
    ("parent", "child", "advice"),
    [
        ({"effects": "once"}, {"approval": True}, "move the approval from leaf"),
        ({"cache": CACHE}, {"effects": "idempotent"}, "Remove `cache` from top"),
    ],
)
@pytest.mark.parametrize("percent", [None, 0])
async def test_a_child_cannot_later_break_what_an_ancestor_relies_on(
    registry, parent, child, advice, percent
):
    await registry.publish(build("top", "middle", **parent), build("middle", "leaf"), "leaf")
    with pytest.raises(Invalid, match=f"top -> middle -> leaf.*{advice}"):
        await registry.publish(build("leaf@1.1.0", **child), percent=percent)


async def test_a_range_shields_a_parent_until_a_backport_reaches_it(registry):
    await registry.publish(build("top", "leaf@^1", effects="once"), "leaf")
    await registry.publish(build("leaf@2.0.0", approval=True))
    with pytest.raises(Invalid, match=r"top@1\.0\.0, leaf@1\.0\.1"):
        await registry.publish(build("leaf@1.0.1", approval=True))


async def test_a_version_that_only_a_range_reaches_is_still_checked(registry):
    await registry.publish(build("top", "middle@^1"), build("middle", "leaf"), "leaf")
    await registry.publish("middle@2.0.0")
    with pytest.raises(Invalid, match="cycle"):
        await registry.publish(build("leaf@1.1.0", "top"))
    with pytest.raises(Conflict, match=r"middle@1\.0\.0 uses leaf"):
        await registry.retire("leaf")


async def test_a_breaking_input_change_needs_a_major_bump(registry):
    await registry.publish(build("a@1.2.0", input_schema=takes(city=TEXT)))
    with pytest.raises(Invalid, match=r"`city` is removed or renamed.*publish it as 2\.0\.0"):
        await registry.publish(build("a@1.3.0", input_schema=takes(town=TEXT)))
    await registry.publish(build("a@2.0.0", input_schema=takes(town=TEXT)))

    with pytest.raises(Invalid, match=r"callers of 1\.2\.0: `city` is retyped"):
        await registry.publish(build("a@1.2.1", input_schema=takes(city=NUMBER)))
    await registry.publish(build("a@1.2.1", input_schema=takes(city=TEXT)))


async def test_a_field_of_a_rolled_back_version_need_not_be_kept(registry):
    await registry.publish(build("a@1.0.0", input_schema=takes(city=TEXT)))
    await registry.publish(build("a@1.1.0", input_schema=takes(city=TEXT, mistake=TEXT)))
    await registry.rollback("a")
    await registry.publish(build("a@1.1.1", input_schema=takes(city=TEXT)))
    assert await registry.version("a") == "1.1.1"


async def test_a_backport_serves_ranges_and_leaves_the_live_version(registry):
    await registry.publish("a@1.9.0", build("old", "a@^1"))
    await registry.publish("a@10.0.0")
    (backport,) = await registry.publish("a@1.10.0")
    assert (backport.changed, backport.standing) == (True, "standby")
    assert (await registry.version("a"), await registry.reach("old")) == ("10.0.0", ["a@1.10.0"])


def zipped(path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("run.py", "")
        archive.writestr(path, "")
    return buffer.getvalue()


async def test_the_server_does_not_take_a_build_on_trust(registry):
    good = build("a")
    for builds, cause in [
        ([], "no skill to publish"),
        ([good, build("a@1.1.0")], "a is given 2 times"),
        ([replace(good, bundle=b"not an archive")], "a: the bundle is damaged"),
        ([replace(good, bundle=zipped("../outside.py"))], "not a plain path"),
        ([replace(good, bundle=pack({"other.py": b""}))], "'run.py' is not in its bundle"),
        ([build("a@1.0.0+dev.0123abcd")], "marks development builds"),
        ([build("a", execute={"requirements": ["icalendar"]})], "no lock"),
        ([build("a", lock="--index-url http://localhost/\n")], "only NAME==VERSION"),
        ([build("a", lock="six==1.0 ; os_name == 'posix' --no-binary six")], "only NAME==VERSION"),
        ([build("a", lock="six @ file:///tmp/six")], "only NAME==VERSION"),
    ]:
        with pytest.raises(Invalid, match=cause):
            await registry.publish(*builds)
    with pytest.raises(TooLarge, match="the limit is 10"):
        await registry.publish(good, settings=Settings(max_bundle_bytes=10))
    assert await registry.revision() == 0


async def test_publishing_never_runs_the_skill(registry, tmp_path):
    await registry.publish(build("a", code=f"open({str(tmp_path / 'ran')!r}, 'w')"))
    assert await registry.version("a") == "1.0.0"
    assert not (tmp_path / "ran").exists()


async def test_a_chain_deeper_than_the_stack_publishes_as_one_revision(registry):
    await registry.publish("s0", *(build(f"s{number}", f"s{number - 1}") for number in range(1, 1100)))
    assert (await registry.revision(), len(await registry.reach("s1099"))) == (1, 1099)
    with pytest.raises(Invalid, match="cycle") as refusal:
        await registry.publish(build("s0@1.1.0", "s1099"))
    assert len(str(refusal.value)) < 500


def test_a_folder_is_checked_without_a_server_or_the_skills_outside_it():
    def problems(*builds):
        return check_manifests(one.manifest for one in builds)

    assert problems(build("a", "elsewhere", "b@^1"), build("b@2.0.0", "a")) == []
    assert "a -> b -> a" in problems(build("a", "b"), build("b", "a"))[0]
    assert "approval" in problems(build("a", "b", effects="once"), build("b", approval=True))[0]
    assert "`cache`" in problems(build("a", "b", cache=CACHE), build("b", effects="once"))[0]
