"""Expressions have the values that CEL's specification gives them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skillyard.manifest import cel

ARGS = {
    "at": "2030-01-31T23:10:05.120-05:00",
    "name": "张三é",
    "nul": "home\0abroad",
    "row": {"z": 1, "a": [2.0, None], "content-type": "text"},
    "unsigned": 2**63,
}


def value_of(expression, **options):
    return cel.to_json(cel.evaluate(expression, {"args": ARGS}, **options))


VALUES = {
    # Times are taken apart in UTC, or in the zone that is named.
    "timestamp('2030-01-01T15:00:00-05:00').getHours() >= 18": True,
    "[timestamp(args.at)].map(t, [t.getFullYear(), t.getMonth(), t.getDate(), t.getHours()])": [
        [2030, 1, 1, 4]
    ],
    "[timestamp(args.at)].map(t, [t.getDayOfMonth(), t.getDayOfWeek(), t.getDayOfYear()])": [[0, 5, 31]],
    "[timestamp(args.at)].map(t, [t.getMinutes(), t.getSeconds(), t.getMilliseconds()])": [[10, 5, 120]],
    "['Asia/Tokyo', '-05:00', '+05:30', 'UTC'].map(zone, timestamp(args.at).getHours(zone))": [13, 23, 9, 4],
    "['01', '07'].map(m, timestamp('2030-' + m + '-01T12:00:00Z').getHours('Europe/Paris'))": [13, 14],
    "timestamp(args.at)": "2030-02-01T04:10:05.12Z",
    "string(timestamp('0987-01-01T00:00:00.000000007Z'))": "0987-01-01T00:00:00.000000007Z",
    "int(timestamp('1969-12-31T23:59:59.5Z'))": -1,
    "duration('36h') + timestamp(86400)": "1970-01-03T12:00:00Z",
    "timestamp(0) - timestamp('1970-01-01T01:00:00.25Z')": "-3600.25s",
    "string(duration('1h2m3ms'))": "3720.003s",
    "[duration('-2h5.25s')].map(d, [d.getHours(), d.getMinutes(), d.getSeconds(), d.getMilliseconds()])": [
        [-2, -120, -7205, -250]
    ],
    "duration('.5m') < duration('31s') && duration('0') == duration('0ns')": True,
    # Text is counted in code points, and all of it is seen.
    "[size(args.name), size(bytes(args.name)), '🙂'.size()]": [3, 8, 1],
    "[args.nul == 'home', args.nul.endsWith('abroad'), args.nul.matches('abroad$')]": [False, True, True],
    "[args.name.indexOf('é'), args.name.substring(1), args.name.substring(0, 1)]": [2, "三é", "张"],
    "['a,b,c'.split(',', 2), 'abc'.split(''), 'abc'.split('', 2), 'a'.split(',', 0)]": [
        ["a", "b,c"],
        ["a", "b", "c"],
        ["a", "bc"],
        [],
    ],
    "[join(['a', 'b'], '-'), 'aaa'.replace('a', 'b', 2), ' É '.trim().lowerAscii(), 'éa'.upperAscii()]": [
        "a-b",
        "bba",
        "É",
        "éA",
    ],
    r"[args.name.matches('^...$'), 'é'.matches(r'\w'), 'é'.matches(r'\pL'), 'a\n'.matches('a$')]": [
        True,
        False,
        True,
        False,
    ],
    r"""['\u00e9\xe9\351', r'\n', '''a'b''', string(b'\xc3\xa9')] // a comment""": ["ééé", "\\n", "a'b", "é"],
    # Numbers
    "[-7 / 2, -7 % 2, 7 % -2, 1 + 2 * 3 - 4, (1 + 2) * 3, 10 - 3 - 2, 0x1F, 7u / 2u]": [
        -3,
        -1,
        1,
        3,
        9,
        5,
        31,
        3,
    ],
    "[1 == 1.0, 1u < 1.5, 2.0 in [2], [1] == [1.0], 1.0 / 0.0 > 1e308]": [True] * 5,
    "[1 == true, 0 in [false], 1 in {true: 0}, [1] == [true], '1' == 1, 0.0 / 0.0 == 0.0 / 0.0]": [False] * 6,
    "[int(-2.9), int('-12'), uint(2.9), double('1e3'), -9223372036854775808]": [-2, -12, 2, 1000.0, -(2**63)],
    "[string(true), string(2.0), string(0.1 + 0.2), string(3u), bool('False')]": [
        "true",
        "2",
        "0.30000000000000004",
        "3",
        False,
    ],
    "args.unsigned + 1u": 2**63 + 1,
    "[min(3, 1.5), [1, 7, 2].max(), sum([]), [1, 2].sum(), sum([1, 0.5])]": [1.5, 7, 0, 3, 1.5],
    "sum([duration('1m'), duration('1s')])": "61s",
    " + ".join(["1"] * 500): 500,
    # An error counts only where nothing else decides.
    "[args.nope && false, args.nope || true, false ? args.nope : 1]": [False, True, 1],
    "[[0, 1].all(x, 1 / x == 5), [0, 1].exists(x, 1 / x == 1)]": [False, True],
    # Lists and maps
    "[[1, 2, 3].filter(x, x > 1), [1, 2, 3].map(x, x > 1, x * 2), [1, 2].exists_one(x, x > 0)]": [
        [2, 3],
        [4, 6],
        False,
    ],
    "[1].map(args, [args, .args.name, [5].map(args, args)])": [[1, "张三é", [5]]],
    "[has(args.row.z), has(args.row.y), 'a' in args.row, args.row.`content-type`]": [
        True,
        False,
        True,
        "text",
    ],
    "{'y': [args.row], 'x': {2u: 'two'}[2.0]}": {"x": "two", "y": [ARGS["row"]]},
    "[type(1) == int, type(timestamp(0)) == google.protobuf.Timestamp, type(null)]": [
        True,
        True,
        "null_type",
    ],
}


@pytest.mark.parametrize("expression", VALUES, ids=lambda expression: expression[:50])
def test_the_value(expression):
    assert json.dumps(value_of(expression)) == json.dumps(VALUES[expression])  # tells 1 from 1.0 and true


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("args.nope", "there is no 'nope'"),
        ("args.nope && true", "there is no 'nope'"),
        ("[0, 1].exists_one(x, 1 / x == 1)", "division by zero"),
        ("args.name.first", "string has no field first"),
        ("[1][-1]", "no item"),
        ("1 + 1.0", r"not defined for \(int, double\)"),
        ("-true", "not defined"),
        ("[1] + {'a': 1}", "not defined"),
        ("null < 1", "not defined"),
        ("1 ? 2 : 3", "true or false"),
        ("9223372036854775807 + 1", "overflow"),
        ("-(-9223372036854775808)", "overflow"),
        ("1u - 2u", "overflow"),
        ("int(1e19)", "overflow"),
        ("int(' 1')", "not a value of that type"),
        ("int('١')", "not a value of that type"),
        (r"string(b'\xff')", "cannot take this value"),
        ("{'a': 1, 'a': 2}", "same key twice"),
        ("'abc'.substring(2, 1)", "ends before it starts"),
        ("'a'.matches('(?=a)')", "RE2"),
        ("timestamp('2030-01-01T09:00:00')", "with its offset"),
        ("timestamp('2030-02-30T09:00:00Z')", "cannot take this value"),
        ("timestamp('9999-12-31T23:00:00Z') + duration('1h')", "years 1 to 9999"),
        *((f"timestamp(0).getHours('{zone}')", "no such time zone") for zone in ("Mars", "Asia", "../x", "")),
        ("duration('1h 30m')", "as in 1h30m"),
        ("duration('3000000h')", "292 years"),
        ("1.0 / 0.0", "not a finite number"),
        ("{1: 2}", "must be strings"),
        ("1 +", "ends too soon"),
        ("1 = 1", "'=' is out of place at character 3"),
        ("'a", "not closed"),
        (r"'\d'", "invalid escape"),
        (r"'\ud800'", "invalid escape"),
        ("has(args)", "takes a field"),
        ("9223372036854775808", "64 bits"),
        ("(" * 500 + "1" + ")" * 500, "nested"),
    ],
    ids=lambda text: text[:30],
)
def test_the_error(expression, cause):
    with pytest.raises(cel.CelError, match=cause):
        value_of(expression)


LEAVES = ["0", "-1", "2u", "0.5", "1e308", "true", "null", "''", "b'a'", "int", "[]", "{}", "x", "args"]
LEAVES += [*(f"args.{name}" for name in ARGS), "timestamp(args.at)", "duration('1h')"]
FORMS = [f"(@ {operator} @)" for operator in ("+", "-", "*", "/", "%", "<", "==", "in", "&&", "||")]
FORMS += [f"{name}({', '.join('@' * count)})" for name in cel.FUNCTIONS for count in (1, 2, 3)]
FORMS += ["-(@)", "[@, @]", "{@: @}", "(@)[@]", "(@).z", "(@ ? @ : @)", "(@).map(x, @)", "(@).all(x, @)"]
EXPRESSIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda form, parts: form.replace("@", "%s").replace("% ", "%% ") % tuple(parts[: form.count("@")]),
        st.sampled_from(FORMS),
        st.lists(inner, min_size=3, max_size=3),
    ),
    max_leaves=9,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(EXPRESSIONS | st.text("ax1.u'\"\\`()[]{},:?!-+ br", max_size=10))
def test_any_expression_gives_json_or_a_cel_error(expression):
    try:
        value = value_of(expression)
    except cel.CelError:
        return
    assert json.loads(json.dumps(value, allow_nan=False)) == value


@pytest.mark.parametrize(
    "expression",
    [
        "rows.exists(row, false) || true",
        "rows == rows",
        "0 in rows",
        "[[rows]] == []",
        "keyed.exists(key, true)",
        "text.contains('b')",
        "'a'.matches('a')",
        "['aa']" + ".map(x, x + x)" * 20,
        "[1]" + ".map(x, [x, x])" * 20 + " == []",
    ],
    ids=lambda text: text[:30],
)
def test_a_budget_stops_every_kind_of_work_that_grows(expression):
    variables = {"rows": [1] * 1000, "keyed": dict.fromkeys(map(str, range(1000))), "text": "a" * 10_000}
    assert cel.evaluate("size(rows) + rows[0] + size(text)", variables, budget=20) == 11_001
    with pytest.raises(cel.OverBudget):
        cel.evaluate(expression, variables, budget=500)
