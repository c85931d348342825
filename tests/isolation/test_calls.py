"""What goes into a runner and what comes out."""

import json
import math
import sys
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skillyard.common.excerpts import excerpt
from skillyard.errors import Invalid
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation.jobs import LoadFailed
from support.runners import Pool


@pytest.fixture(scope="module")
def execute(pool):
    code = """
        from skillyard import CallFailed, Retry, SkillError
        def run(ctx, body):
            names = {**globals(), "ctx": ctx}
            exec(body, names)
            return names.get("value")
    """
    skill = pool.skill(code)
    return lambda body, **overrides: pool.run(skill, {"body": body}, **overrides)


def test_values_come_back_exactly_as_they_went_in(pool):
    arguments = {"z": "下周二 🎉\0", "a": 10**30 + 1, "ctx2": [1.0, None, True], "big": "é" * 400_000}
    report = pool.run(pool.skill("def run(ctx, /, **arguments): return arguments"), arguments)
    assert report.result == json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("{'a': [float('nan')]}", "result.a[0] is NaN"),
        ("'\\ud800'", "lone surrogate"),
        ("{1, 2}", "of type set"),
        ("'x' * 2**24", "the limit is 16,777,216"),
        ("[]; value.append(value)", "nested more than 100"),
    ],
)
def test_a_result_that_is_not_json_is_explained(execute, value, words):
    report = execute(f"value = {value}")
    assert report.kind == "invalid_output" and words in report.message


def test_models_are_dumped_at_any_depth_with_their_secrets_masked(pool):
    code = """
        import datetime, pydantic
        class Login(pydantic.BaseModel):
            day: datetime.date
            password: pydantic.SecretStr
        def run(ctx):
            return {"logins": [Login(day="2027-01-05", password="hunter2")]}
    """
    assert pool.result(pool.skill(code)) == {"logins": [{"day": "2027-01-05", "password": "*" * 10}]}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("SkillError('Say which day.')", {"kind": "skill_error", "message": "Say which day."}),
        ("SkillError('a\\0\\ud800')", {"kind": "skill_error", "message": "a\\x00\\ud800"}),
        ("Retry(after='2')", {"kind": "retry", "retry_after": 2}),
        ("Retry(after=float('nan'))", {"kind": "retry", "retry_after": None}),
        ("KeyError('private')", {"kind": "exception", "message": "", "exception_type": "KeyError"}),
        ("KeyboardInterrupt", {"kind": "exception", "exception_type": "KeyboardInterrupt"}),
        ("CallFailed('timeout', call_id='a')", {"kind": "child_failed", "child_id": "a"}),
        (
            "ExceptionGroup('', [CallFailed('x', call_id='a'), "
            "CallFailed('x', call_id='b', status='outcome_unknown')])",
            {"kind": "child_failed", "child_id": "b"},
        ),
        ("ExceptionGroup('', [CallFailed('x', call_id='a'), OSError()])", {"kind": "exception"}),
    ],
)
def test_each_exception_has_its_kind(execute, error, expected):
    report = execute(f"raise {error}")
    assert {name: getattr(report, name) for name in expected} == expected


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_traceback_starts_at_the_skills_code(pool, kind):
    lines = pool.run(pool.skill(f"{kind} run(ctx): raise ValueError('why')")).traceback.splitlines()
    assert 'run.py", line 2, in run' in lines[1] and lines[-1] == "ValueError: why"


def test_a_huge_exception_is_cut_to_size(execute):
    report = execute("raise SkillError('词 ' * 10**6)")
    assert report.kind == "skill_error" and 1000 < len(report.message) < 9000


def test_each_call_has_its_own_log(execute):
    assert execute("print('one'); os.system('echo two >&2')").log == "one\ntwo\n"
    assert execute("ctx.log('a', n=1); ctx.log.warning('%d%%', 5)").log == "[info] a n=1\n[warning] 5%\n"


@pytest.mark.parametrize(
    "leaf",
    [
        *(
            1e16,
            1e-7,
            -0.0,
            0.1 + 0.2,
            2**70,
            10**4299,
            '\0\x7f\u2028"🎉',
            "NaN",
            "7" * 4301,
            (1, 2),
            date.min,
        ),
        *(math.nan, -math.inf, -(10**4300), "\ud800", {"\ud800": 1}, {1: 2}, {3}, b"", [[[]]], "x" * 5000),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_the_quick_way_to_write_a_result_gives_the_same_value_or_the_same_refusal(leaf):
    assert "pydantic_core" in sys.modules
    value, max_bytes = [{"a": leaf}], 5000

    def outcome(encode):
        try:
            return repr(json.loads(encode()))
        except Invalid as problem:
            return str(problem)

    quick = outcome(lambda: jsonvalues.encode_result(value, max_bytes, 3))
    assert quick == outcome(lambda: jsonvalues.encode_with_models(value, "result", max_bytes, 3))


def test_the_quick_way_to_read_a_large_value_changes_nothing():
    numbers = [5e-324, 1.7976931348623157e308, 0.1 + 0.2, -0.0, 1.0, 2**64, 10**4299]
    for text in (json.dumps({"b": numbers, "a": '\0"🎉'}), "[" * 300 + "]" * 300):
        assert json.dumps(jsonvalues.parse_large(bytearray(text.encode()))) == text


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("XYZ \n", min_size=3, max_size=30), st.integers(0, 30), st.integers(2, 120))
def test_a_cut_never_leaves_part_of_a_secret(inside, padding, length):
    secret = f"<{inside}>"
    cut = excerpt(("ab " * padding + secret + " cd") * 9, length, [secret])
    assert not set(cut.replace(secret, "")) & set("<XYZ>")


def test_a_cut_log_leaves_no_part_of_a_secret_or_of_a_write_only_argument(tmp_path):
    schema = {"type": "object", "properties": {"phrase": {"type": "string", "writeOnly": True}}}
    code = "def run(ctx, phrase): print((ctx.secret('KEY') + ' ') * 50, (phrase + ' ') * 50)"
    key, phrase = "KEY\n" * 19 + "END", "OPEN " * 19 + "SESAME"
    with Pool(tmp_path, max_log_bytes=500) as pool:
        log = pool.run(pool.skill(code, schema=schema), {"phrase": phrase}, secrets={"KEY": key}).log
    assert key in log and phrase in log
    assert log.replace(key, "").replace(phrase, "").strip() == "[… left out …]"


def test_secrets_come_from_the_environment_or_a_folder_and_only_if_declared(tmp_path, monkeypatch):
    (tmp_path / "FILED").write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    monkeypatch.setenv("SKILLYARD_SECRET_SET", "from a variable")
    monkeypatch.setenv("SKILLYARD_SECRET_OTHER", "another skill's")
    code = "def run(ctx, name): return ctx.secret(name), list(os.environ.values())"
    with Pool(tmp_path / "pool", secrets_dir=tmp_path) as pool:
        skill = pool.skill(code, secrets=["SET", "FILED"], optional_secrets=["UNSET"])
        secrets = pool.runners.secrets(skill)
        assert secrets == {"SET": "from a variable", "FILED": "from a file", "UNSET": ""}
        value, environment = pool.result(skill, {"name": "SET"}, secrets=secrets)
        assert value == "from a variable" and not {value, "another skill's"} & set(environment)
        assert "execute.secrets" in pool.run(skill, {"name": "OTHER"}, secrets=secrets).message
        with pytest.raises(LoadFailed, match="SKILLYARD_SECRET_MISSING"):
            pool.runners.secrets(pool.skill(code, secrets=["MISSING"]))


def test_bundle_files_named_like_the_standard_librarys_break_nothing(pool):
    code = """
        import asyncio, calendar, dates
        from lib import dates as same
        async def run(ctx): return calendar.isleap(2028), dates.YEAR, same.YEAR
    """
    files = {"asyncio.py": "1 / 0", "inspect.py": "1 / 0", "lib/dates.py": "YEAR = 2028"}
    assert pool.result(pool.skill(code, files=files, entry="calendar.py")) == [True, 2028, 2028]


def test_a_plain_skill_loads_no_heavy_module(execute):
    modules = set(json.loads(execute("value = list(sys.modules)").result))
    assert "json" in modules
    assert not modules & {"psycopg", "celery", "structlog", "psutil", "sqlalchemy", "httpx2"}
