import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skillyard.common.scrubbing import Scrubber
from skillyard.errors import Invalid
from skillyard.manifest.schemas import OutputSchema
from skillyard.manifest.schemas.masking import unmask
from skillyard.sdk.jsonvalues import encode

TOKEN = "".join(f"{n:03x}" for n in range(100, 170))


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        (["123"], "123 1234 a123 (123)", "*** 1234 a123 (***)"),
        (["]^-"], "a ]^- b", "a *** b"),
        (["密码"], "我的密码是", "我的***是"),
        (["abc", "cdefghij"], "xabcdefghij", "xab***"),
        (["hunter2", "hunter2-and-more"], "é hunter2-and-more\ud800hunter2", "é ***\ud800***"),
        (["a b/c&d!"], "?key=a+b%2Fc%26d%21", "?key=***"),
        ([TOKEN * 20], f"<{TOKEN * 20}>", "<***>"),
        ([TOKEN], "wait… what…", "wait… what…"),
    ],
)
def test_secrets_are_masked_and_nothing_else_is(values, text, expected):
    assert Scrubber(values).text(text) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab-", min_size=1, max_size=6), min_size=1), st.text("ab- "))
def test_a_short_secret_is_masked_wherever_it_stands_alone(values, text):
    alone = "|".join(rf"(?<!\w){value}(?!\w)" for value in sorted(values, key=len, reverse=True))
    assert Scrubber(values).text(text) == re.sub(alone, "***", text)


def test_forty_thousand_secrets_are_all_masked():
    values = [f"{n:06d}" for n in range(20_000)] + [f"token-{n}-x" for n in range(20_000)]
    assert Scrubber(values).text(" ".join(values)) == " ".join(["***"] * 40_000)


def test_a_message_that_shortens_a_secret_keeps_no_part_of_it():
    with pytest.raises(Invalid) as not_json:
        encode({TOKEN: float("nan")}, "result", max_bytes=1000, max_nesting=5)
    problem = OutputSchema({"additionalProperties": {"type": "integer"}}).problem({TOKEN: "x"})
    assert Scrubber([TOKEN]).text(str(not_json.value)).startswith("result.***… is NaN")
    assert Scrubber([TOKEN]).text(problem).startswith("result.***…***: expected an integer")


def payees(*pairs):
    return {"to": [{"name": name, "pin": pin} for name, pin in pairs]}


REAL, SHOWN = payees(("ann", "1111"), ("bob", "2222")), payees(("ann", "***"), ("bob", "***"))


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        ([("bob", "***")], [("bob", "2222")]),
        ([("bob", "***"), ("ann", "***")], [("bob", "2222"), ("ann", "1111")]),
        ([("bob", "***"), ("bob", "***")], [("bob", "2222"), ("bob", "2222")]),
        ([("anne", "***"), ("bob", "***")], [("anne", "1111"), ("bob", "2222")]),
        ([("cy", "3333"), ("ann", "***")], [("cy", "3333"), ("ann", "1111")]),
    ],
)
def test_an_approvers_edit_leaves_each_secret_with_its_own_item(edited, expected):
    assert unmask(payees(*edited), SHOWN, REAL) == payees(*expected)


@pytest.mark.parametrize(
    "edited", [payees(("bobby", "***")), payees(("bobby", "***"), ("anne", "***")), {"too": SHOWN["to"]}]
)
def test_an_edit_that_hides_whose_secret_it_keeps_is_refused(edited):
    with pytest.raises(Invalid, match="which secret"):
        unmask(edited, SHOWN, REAL)


def test_stars_are_plain_text_where_nothing_was_masked():
    edited = {"note": "***urgent***", "pin": "***", "amount": 1.0}
    shown = {"note": "hi", "pin": "***", "amount": 1}
    assert json.dumps(unmask(edited, shown, shown | {"pin": "1111"})) == json.dumps(edited | {"pin": "1111"})
