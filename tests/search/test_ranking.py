"""What is found, for whom, and in which version."""

import pytest

from support.registry import build, takes
from support.search import CHINESE, catalogue, desk

pytestmark = pytest.mark.anyio


@pytest.fixture
async def lexical(database_url):
    async with desk(database_url, embedding_model="none") as one:
        await one.publish(*catalogue())
        yield one


async def test_the_model_finds_what_shares_no_word_and_never_ranks_chinese(database_url):
    async with desk(database_url) as one:
        await one.publish(*catalogue(), *catalogue(CHINESE))
        english = await one.select("do I need an umbrella")
        assert (english.found[0].resolved.skill.name, english.mode, english.note) == (
            "get_weather",
            "hybrid",
            None,
        )

        chinese = await one.select("我的快递到哪里了")
        assert [found.resolved.skill.name for found in chinese.found] == ["query_parcel"]
        assert chinese.mode == "lexical"
        assert "cannot read" in chinese.note
        assert (await one.select("Какая завтра погода?")).found == []
        sql = "SELECT skill FROM embeddings JOIN skill_versions ON id = version_id WHERE vector = ''"
        assert {row["skill"] for row in await one.database.fetch(sql)} == set(CHINESE)

        # Having no vector is no handicap, and a foreign word does not cost a query its vector.
        assert (await one.names("where is my parcel"))[0] == "query_parcel"
        assert (await one.names("do I need an umbrella in 北京"))[0] == "get_weather"


async def test_near_duplicates_do_not_crowd_out_a_second_request(lexical):
    alike = {f"rain_{n}": "Daily rain, wind and snow outlook for a town." for n in range(6)}
    await lexical.publish(*catalogue(alike))
    asked = "daily rain, wind, snow outlook for my town, and then reserve restaurant seats"
    assert "book_table" in await lexical.names(asked)


async def test_without_a_model_search_is_lexical_and_says_so(lexical):
    selection = await lexical.select("reserving restaurants")
    assert [found.resolved.skill.name for found in selection.found] == ["book_table"]
    assert (selection.mode, selection.is_settled) == ("lexical", True)
    assert "No embedding model" in selection.note


async def test_names_examples_and_parameters_are_searched_in_any_script(lexical):
    fields = takes(
        box={"type": "object", "properties": {"size": {"enum": ["jumbo"], "description": "Girth."}}}
    )
    await lexical.publish(
        build("shipCrate", input_schema=fields, examples=["despatch it"]),
        *catalogue(
            {"ru": "Прогноз погоды.", "ja": "メールを送る", "fr": "Réserver un hôtel.", "hi": "किताब खोजें"}
        ),
    )
    for query in ("crates", "jumbo", "girth", "despatched", "ＪＵＭＢＯ", "use shipCrate to play music"):
        assert (await lexical.names(query))[0] == "shipCrate", query
    for query, name in {"погода": "ru", "メール": "ja", "hotel": "fr", "किताब": "hi"}.items():
        assert await lexical.names(query) == [name]


async def test_what_a_skill_is_not_for_does_not_find_it(lexical):
    assert await lexical.names("reminder") == ["set_alarm"]


async def test_hot_skills_always_come_and_internal_disabled_or_retired_ones_never(lexical):
    await lexical.publish(
        build("ask_user", exposure="hot"),
        build("secret_song", exposure="internal"),
        build("old_song"),
        build("bad_song"),
    )
    assert len(await lexical.names("song")) == 4
    earlier = await lexical.pin()
    await lexical.retire("old_song")
    await lexical.disable("bad_song")
    assert await lexical.names("song") == ["play_music", "ask_user"]
    assert set(await lexical.names("song", pin=earlier)) == {"play_music", "old_song", "ask_user"}


async def test_only_what_the_key_and_the_session_may_call_is_found_or_affects_a_score(lexical):
    before = (await lexical.select("bill", actions=[])).found[0].score
    await lexical.publish(
        build("pay_bill", execute={"allowed_actions": ["bank.pay"]}),
        build("helper"),
    )
    await lexical.publish(build("settle_bill", "helper"))
    assert set(await lexical.names("bill", actions=[])) == {"send_invoice", "settle_bill"}

    await lexical.publish(build("helper@1.1.0", execute={"allowed_actions": ["bank.pay"]}))
    [only] = (await lexical.select("bill", actions=["mail.*"])).found
    assert (only.resolved.skill.name, only.score) == ("send_invoice", before)
    assert len(await lexical.names("bill", actions=["bank.*"])) == 3
    assert await lexical.names("bill", actions=["bank.*"], session_actions=["mail.*"]) == ["send_invoice"]


async def test_a_session_searches_the_versions_that_it_will_run(lexical):
    old = await lexical.pin()
    await lexical.publish(build("play_music@1.1.0", description="Start a podcast."))
    assert await lexical.names("podcast") == ["play_music"]
    assert await lexical.names("album") == []
    for pin in (old, await lexical.pin(play_music="1.0.0")):
        assert (await lexical.names("album", pin=pin), await lexical.names("podcast", pin=pin)) == (
            ["play_music"],
            [],
        )

    await lexical.publish(build("play_music@1.2.0", description="Start a podcast."), percent=50)
    await lexical.publish("unrelated")
    seen = set()
    for seed in map(str, range(20)):
        pin = await lexical.pin(seed)
        [found] = (await lexical.select("podcast", pin=pin)).found
        assert found.resolved.skill.version == await lexical.version("play_music", pin)
        seen.add(found.resolved.skill.version)
    assert seen == {"1.1.0", "1.2.0"}


async def test_a_catalogue_that_fits_the_limit_is_offered_whole_and_an_empty_one_is_no_error(database_url):
    async with desk(database_url, embedding_model="none") as one:
        assert await one.names("anything", actions=["a"]) == []
        await one.publish(*catalogue(CHINESE))
        assert await one.names("请假") == ["apply_leave", "query_parcel"]
