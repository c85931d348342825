"""The workflow editor, used in Chromium as people use it. All in one module, so that they share one browser."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from skillyard.drafts import sources
from support.console import Visitor
from support.skills import write_skill
from support.tools import mcp_client
from support.workflows import workflow

ROOT = Path(__file__).parents[2]
MARKUP = '<img src=x onerror="document.title=1">&amp;'
AWKWARD = r"""
# Kept at the top.
owner: "007"
retry: {attempts: 2, backoff_seconds: 1.0}
name: awkward
version: 1.0.0
description: Has awkward values.
input_schema: {type: object, properties: {"2": {type: [string, "null"]}, "1": {const: 1.0}}}
execute:
  steps:
    - id: first  # Follows its step.
      set:
        numbers: [1180591620717411303425, -9007199254740993, 1.0, -0.0, 1.0e+22, 1.5e-7, 0x1F, 0.1]
        keys: {"10": a, "9": b, 2: c, z: d, __proto__: {x: 1}, "": e, "<<": f, "true": g}
        words: ["yes", no, "007", "1.0", "1e3", "null", "~", "", " x ", "2030-01-01", "a: b", "# not", 12:30]
        escapes: ["a\r\nb", "\t\0\u0085\u2028\ufeff\u202e", "😀 é 订单", "\\\"", "$${HOME}", "end\n\n"]
        empty: &shared [{}, [], null, true]
        again: *shared
        block: |
          one
          # not a comment
    - {id: second, return: "${vars.numbers}", not_a_known_key: [1.0]}
  runtime: workflow
  memory_mb: 256
"""


def having(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


@pytest.fixture(scope="module", autouse=True)
def skills(browser, cluster, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("skills"), {"type": "string"}
    write_skill(
        folder,
        "ed_basket",
        "def run(ctx, basket): return {'is_paid': basket != 'unpaid', 'items': [{'sku': 'A'}, {'sku': 'B'}]}",
        input_schema=having(basket=text),
        output_schema=having(is_paid={"type": "boolean"}, items={"type": "array", "items": having(sku=text)}),
        execute={"allowed_actions": ["baskets.read"]},
    )
    write_skill(
        folder,
        "ed_ship",
        "def run(ctx, sku, boxes=1): return {'parcel': f'{boxes} of {sku}'}",
        effects="idempotent",
        input_schema={**having(sku=text, boxes={"type": "integer"}), "required": ["sku"]},
        output_schema=having(parcel=text),
        execute={"allowed_actions": ["parcels.write"]},
    )
    write_skill(
        folder, "ed_recall", "def run(ctx, parcel): ...", input_schema=having(parcel=text), description=MARKUP
    )
    cluster.publish(folder)


@pytest.fixture(scope="module")
def author(cluster):
    return cluster.key("ed-author", ["compose"], ["baskets.*", "parcels.*"])


@pytest.fixture
def edit(cluster, tabs, author):
    def open_editor(source):
        draft = cluster.http(author).post("/v1/drafts", json={"source": source}).json()
        return Editor(tabs.open(f"/console/workflows/drafts/{draft['id']}", author), cluster.http(author))

    return open_editor


class Editor:
    def __init__(self, page, http):
        self.page, self.http = page, http
        self.panel = page.get_by_role("complementary")
        page.set_viewport_size({"width": 1500, "height": 1100})
        self.saved()
        self.address = f"/v1/drafts/{page.url.rpartition('/')[2]}"

    def saved(self):
        expect(self.page.locator("#saving")).to_have_text("Saved")

    def stored(self):
        self.saved()
        return self.http.get(self.address).json()["source"]

    def steps(self):
        return sources.read(self.stored()).value["execute"]["steps"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.panel.get_by_label(name, exact=True).filter(visible=True)

    def card(self, id):
        return self.page.locator(f".step[data-id={id}]")

    def gap(self, where):
        return self.button(f"Add a step {where}")

    def offer(self, title):
        self.page.get_by_role("searchbox").fill(title)
        expect(self.page.locator("#offers .offer").first).to_contain_text(title)
        expect(self.page.locator("#announcer")).to_contain_text("found")
        return self.page.locator("#offers .offer").first

    def drag(self, source, target, drop=True):
        self.saved()
        source.hover()
        self.page.mouse.down()
        self.page.mouse.move(700, 300, steps=2)
        box = target.bounding_box()
        self.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
        expect(target).to_have_class("aimed")
        if drop:
            self.page.mouse.up()

    def bind(self, name, expression):
        self.button(f"{name}: choose a value").click()
        self.page.get_by_role("option").filter(has=self.page.get_by_text(expression, exact=True)).click()

    def write(self, name, mode, text):
        self.field(f"How {name} is given").select_option(label=mode)
        self.panel.get_by_role("textbox", name=name, exact=True).fill(text)

    def keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def said(self, text):
        expect(self.page.locator("#announcer")).to_have_text(text)


def outline(steps):
    def lanes(step):
        return [step[key] for key in ("then", "else", "steps") if key in step] + step.get("parallel", [])

    return " ".join(step["id"] + "".join(f"({outline(lane)})" for lane in lanes(step)) for step in steps)


def meaning(source):
    """As text, in which 1 is not 1.0 and the order of keys counts."""
    return json.dumps(sources.read(source).value)


def over_mcp(cluster, api_key, name, arguments):
    async def call():
        async with mcp_client(cluster.url, api_key, "2025-11-25") as mcp:
            return await mcp.call_tool(name, arguments)

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(call())).result()


def calls_of(cluster, skill):
    return cluster.sql("SELECT count(*) FROM calls WHERE skill = %s", [skill])[0]["count"]


def test_a_workflow_is_dragged_together_tested_reviewed_published_and_called_over_mcp(cluster, tabs, author):
    page, shipped = tabs.open("/console/workflows", author), calls_of(cluster, "ed_ship")
    page.get_by_role("button", name="New workflow").click()
    page.get_by_role("textbox", name="Name").fill("ed_ship_basket")
    page.get_by_role("textbox", name="Description").fill("Ship each item of a basket that is paid for.")
    page.get_by_role("button", name="Create").click()
    editor = Editor(page, cluster.http(author))
    editor.button("Add an input").click()
    page.keyboard.type("basket\n")

    editor.drag(editor.offer("ed_basket"), editor.gap("at the start of the workflow"))
    expect(editor.card("ed_basket")).to_contain_text("basket is required")
    editor.bind("basket", "args.basket")
    editor.drag(editor.offer("Branch"), editor.gap("after ed_basket"))
    editor.bind("Condition", "steps.ed_basket.is_paid")
    editor.drag(editor.offer("Loop"), editor.gap("at the start of Yes of branch"))
    editor.bind("List", "steps.ed_basket.items")
    editor.drag(editor.offer("ed_ship"), editor.gap("after branch"))
    editor.drag(editor.card("ed_ship").locator(".head"), editor.gap("at the start of Each round of loop"))
    editor.bind("sku", "item.sku")
    editor.write("boxes", "Expression", "item_index + 1")
    editor.card("loop").click()
    editor.bind("Collect", "steps.ed_ship.parcel")
    editor.drag(editor.offer("Return"), editor.gap("after loop, in Yes of branch"))
    editor.bind("Result", "steps.loop")
    editor.drag(editor.offer("Return"), editor.gap("at the start of No of branch"))
    editor.write("Result", "Text", "Not paid")
    assert outline(editor.steps()) == "ed_basket branch(loop(ed_ship) done)(done_2)"
    expect(page.locator("#problem-count")).to_have_text("No problems")

    editor.button("Test").click()
    page.keyboard.type("b-1")
    editor.button("Run the test").click()
    expect(editor.panel.locator(".badge")).to_have_text("Succeeded")
    expect(editor.card("ed_basket").locator(".outcome")).to_contain_text('Ran {"is_paid":true')
    expect(editor.card("ed_ship").locator(".outcome")).to_have_text('Faked 2× {"parcel":"sample"}')
    expect(editor.card("done_2")).to_have_attribute("data-skipped", "")
    assert calls_of(cluster, "ed_ship") == shipped
    editor.button("Submit for review").click()
    expect(page.locator("#standing")).to_have_text("In review")

    agent = cluster.key("ed-agent")
    assert cluster.http(agent).get("/v1/skills/ed_ship_basket").status_code == 404
    review = tabs.open("/console/workflows?q=ed_ship_basket", cluster.key("ed-reviewer", ["publish"]))
    review.get_by_role("link", name="Review").click()
    expect(review.get_by_role("region", name="What it can reach")).to_contain_text(
        "baskets.read parcels.write"
    )
    expect(review.locator("#diagram .step")).to_have_count(6)
    review.get_by_role("button", name="Publish", exact=True).click()
    review.get_by_role("button", name="Publish now").click()
    expect(review.get_by_role("status")).to_have_text("ed_ship_basket 1.0.0 is published.")

    reply = over_mcp(cluster, agent, "ed_ship_basket", {"basket": "b-1"})
    assert reply.structured_content == {"result": ["1 of A", "2 of B"]}
    assert "Not paid" in over_mcp(cluster, agent, "ed_ship_basket", {"basket": "unpaid"}).content[0].text
    assert calls_of(cluster, "ed_ship") == shipped + 2


def test_yaml_goes_through_the_editor_unchanged_in_meaning(edit):
    examples = [path.read_text() for path in sorted(ROOT.glob("skills/orders/*/skill.yaml"))]
    assert len(examples) >= 2
    editor = edit("")
    for source in (*examples, AWKWARD):
        editor.page.get_by_role("tab", name="YAML").click()
        editor.page.get_by_label("The workflow as YAML").fill(source)
        assert editor.stored() == source
        editor.page.get_by_role("tab", name="Diagram").click()
        editor.page.locator("button.head").first.focus()
        editor.keys("End", *["ArrowUp"] * editor.page.locator("#diagram button").count())
        assert editor.stored() == source, "looking at each step changes nothing"

        editor.page.locator("button.head").first.focus()
        editor.keys("Alt+ArrowDown")
        assert meaning(editor.stored()) != meaning(source)
        editor.keys("Alt+ArrowUp")
        assert editor.stored() != source and meaning(editor.stored()) == meaning(source)

    assert re.findall(r"(?m)^ *(# [A-Z].*)\n *(.*)", editor.stored()) == [
        ("# Kept at the top.", 'owner: "007"'),
        ("# Follows its step.", "- id: first"),
    ]
    editor.card("first").click()
    numbers = editor.field("numbers").input_value()
    assert numbers == "[1180591620717411303425, -9007199254740993, 1.0, -0.0, 1e+22, 1.5e-07, 31, 0.1]"
    editor.field("numbers").fill(numbers.replace("0.1]", "2.0, 18446744073709551617]"))
    assert meaning(editor.stored()) == meaning(AWKWARD.replace("0.1]", "2.0, 18446744073709551617]"))


def test_the_keyboard_alone_adds_binds_nests_and_removes_steps_and_says_so(edit):
    steps = "- {id: both, parallel: [[], []]}\n- {id: last, return: 1}"
    editor = edit(workflow("ed_keys", steps, input_schema=having(code={"type": "string"})))
    page = editor.page
    editor.keys("/")
    page.keyboard.type("ed_basket\n")
    editor.said("Added ed_basket after both.")
    editor.keys("Alt+ArrowUp")
    editor.said("Moved ed_basket to the start of Branch 2 of both.")
    editor.keys("m")
    page.keyboard.type("start Branch 1\n")
    editor.said("Moved ed_basket to the start of Branch 1 of both.")
    expect(page.locator(":focus")).to_have_accessible_name(
        re.compile("1 of 1 in Branch 1 of both. Problem: .*basket is")
    )

    editor.keys("Enter", "ControlOrMeta+a")
    page.keyboard.type("basket")
    editor.keys(*["Tab"] * 5)
    expect(editor.button("basket: choose a value")).to_be_focused()
    editor.keys("Enter")
    expect(page.get_by_role("dialog").get_by_role("option", selected=True)).to_have_text("args.code string")
    editor.keys("Enter")
    expect(editor.button("basket: args.code")).to_be_focused()
    editor.keys("Escape", "ArrowDown", "ArrowDown", "Enter")
    page.keyboard.type("variables\n")
    editor.said("Added values at the start of Branch 2 of both.")
    assert outline(editor.steps()) == "both(basket)(values) last"

    editor.keys("Delete")
    assert outline(editor.steps()) == "both(basket)() last"
    editor.keys("ControlOrMeta+z")
    assert outline(editor.steps()) == "both(basket)(values) last"
    editor.keys("ControlOrMeta+Shift+z")
    assert editor.steps()[0]["parallel"] == [
        [{"id": "basket", "call": "ed_basket", "with": {"basket": "${args.code}"}}],
        [],
    ]


def test_a_fallback_and_an_undo_are_dropped_on_a_step_and_tested_with_a_pretended_failure(cluster, edit):
    steps = "- {id: spare, call: ed_ship, with: {sku: B}}\n- {id: ship, call: ed_ship, with: {sku: A}}"
    editor = edit(workflow("ed_spare", steps, execute={"allowed_actions": ["parcels.write"]}))
    spare, ship = editor.card("spare").locator(".head"), editor.card("ship")
    editor.drag(spare, editor.gap("after ship"), drop=False)
    editor.keys("Escape")
    editor.page.mouse.up()
    assert outline(editor.steps()) == "spare ship"
    editor.drag(spare, ship.locator("[data-role=fallback]"))
    editor.drag(editor.offer("ed_recall"), ship.locator("[data-role=undo]"))
    editor.bind("parcel", "result.parcel")
    [step] = editor.steps()
    assert step["fallback"] == {"call": "ed_ship", "with": {"sku": "B"}}
    assert step["undo"] == {"call": "ed_recall", "with": {"parcel": "${result.parcel}"}}
    expect(editor.panel).to_contain_text(MARKUP)

    editor.button("Test").click()
    editor.panel.get_by_text("Pretend a step").click()
    editor.field("What ship does").select_option("error")
    editor.field("ship fails with").fill(MARKUP)
    editor.panel.get_by_label("Make effects real").check()
    editor.button("Run with real effects").click()
    expect(ship.locator(".outcome")).to_have_text(['Ran {"parcel":"1 of B"}', f"Failed {MARKUP}"])
    expect(editor.panel.get_by_label("Make effects real")).not_to_be_checked()
    assert editor.page.locator("main img").count() == 0


def test_problems_show_on_their_step_and_field_and_renaming_makes_none(edit):
    steps = """
        - {id: one, call: ed_basket, with: {basket: "${args.code} args.code"}}
        - {id: two, call: ed_ship, with: {sku: "${steps.one.is_paid}"}}
        - {id: three, return: "${'steps.one' + string(steps.one.is_paid)} $${steps.one}"}
        - {id: four, http: {url: "https://desk.example.com/"}}"""
    actions = {"allowed_actions": ["baskets.read", "parcels.write"]}
    editor = edit(workflow("ed_wrong", steps, input_schema=having(code={"type": "string"}), execute=actions))
    editor.field("Name of the input").fill("basket")
    editor.button("Submit for review").click()
    expect(editor.page.get_by_role("alert")).to_contain_text("cannot be submitted")
    expect(editor.page.locator(".step[data-wrong] .head strong")).to_have_text(["two", "four"])
    editor.keys("Enter")
    expect(editor.page.locator(":focus")).to_have_accessible_description(
        re.compile("is boolean, where string is")
    )
    editor.write("sku", "Text", "007")
    for mode in ("From the list", "Fields", "Text"):  # as arrow keys pass through them
        editor.field("How sku is given").select_option(label=mode)
    editor.card("four").click()
    editor.button("Allow this host").click()
    editor.button("Move to…").click()
    editor.page.get_by_role("option", name="After two").click()
    editor.card("one").click()
    editor.field("Step name").fill("first")
    editor.keys("Enter")
    expect(editor.page.locator("#problem-count")).to_have_text("No problems")
    first, two, _, three = editor.steps()
    assert (first["with"], two["with"]) == ({"basket": "${args.basket} args.code"}, {"sku": "007"})
    assert three["return"] == "${'steps.one' + string(steps.first.is_paid)} $${steps.one}"

    editor.page.get_by_role("tab", name="YAML").click()
    editor.page.get_by_label("The workflow as YAML").fill("name: fine\nsteps: [unclosed")
    expect(editor.page.locator("#problem-list")).to_contain_text("Line 2 is not valid YAML")
    editor.button("Undo the last edit").click()
    assert outline(editor.steps()) == "first two four three"


def test_an_edit_from_elsewhere_is_a_conflict_in_which_neither_side_is_lost(edit):
    editor = edit(workflow("ed_shared", "- {id: done, return: 1}"))

    def clash(mine):
        revision = editor.http.get(editor.address).json()["revision"]
        theirs = workflow("ed_shared", "- {id: done, return: 1}", description=f"Not {mine}")
        editor.http.put(editor.address, json={"source": theirs, "revision": revision}).raise_for_status()
        editor.field("Description").fill(mine)
        expect(editor.page.get_by_role("alert")).to_contain_text("changed somewhere else")
        assert editor.http.get(editor.address).json()["source"] == theirs
        return theirs

    theirs = clash("First")
    editor.button("Keep mine").click()
    assert "description: First" in editor.stored()
    editor.button("Redo the edit").click()
    assert editor.stored() == theirs

    theirs = clash("Second")
    editor.button("Load theirs").click()
    expect(editor.field("Description")).to_have_value("Not Second")

    theirs = clash("Third")
    with editor.page.expect_navigation():
        editor.button("Save mine as a new draft").click()
    assert "description: Third" in Editor(editor.page, editor.http).stored()
    assert editor.http.get(editor.address).json()["source"] == theirs


def test_edits_outlast_a_lost_sign_in_and_leaving_before_they_are_saved_warns(cluster, edit, author):
    editor = edit(workflow("ed_patient", "- {id: done, return: 1}"))
    page = editor.page
    page.context.clear_cookies()
    editor.field("Description").click()
    editor.field("Description").fill("Typed while signed out")
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in has ended")
    with page.expect_event("dialog") as warning:
        page.close(run_before_unload=True)
    warning.value.dismiss()

    with Visitor(cluster.url).sign_in(author) as visitor:
        page.context.add_cookies(
            [{"name": n, "value": v, "url": cluster.url} for n, v in visitor.cookies.items()]
        )
    editor.keys("ControlOrMeta+s")
    assert "Typed while signed out" in editor.stored()
