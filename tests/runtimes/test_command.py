import pytest

from skillyard_worker.isolation.preflight import can_confine
from support.existing_tools import write_files

TEXT, NUMBER, TEXTS = {"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"type": "string"}}
WORDS = {"words.sh": '#!/bin/sh\nfor word; do printf "%s|" "$word"; done\n'}


def command(*argv, **more):
    return {"runtime": "command", "argv": argv, **more}


@pytest.fixture(scope="module")
def words(tools):
    argv = [
        "${args.first}",
        ["--limit", "${args.limit}"],
        ["-e", "${args.patterns}"],
        ["--name=${args.name}"],
        {"when": "${args.loud}", "then": ["-v"]},
        "--",
        ["${args.paths}"],
    ]
    optional = {"limit": NUMBER, "patterns": TEXTS, "name": TEXT, "loud": {"type": "boolean"}, "paths": TEXTS}
    return tools.tool(command("./words.sh", *argv), {"first": TEXT, **optional}, optional, files=WORDS)


@pytest.mark.parametrize("text", ["a b; rm x", "$(id) `id` *", "${args.limit} ${secrets.X}", "", "'\"\n你好"])
def test_an_argument_is_one_word_whatever_it_holds(tools, words, text):
    assert tools.result(words, {"first": text}) == f"{text}|--|"


def test_groups_are_left_out_or_repeated_whole(tools, words):
    given = {"first": "a", "limit": 0, "patterns": ["x", "y"], "loud": True, "paths": ["p", "q"]}
    assert tools.result(words, given) == "a|--limit|0|-e|x|-e|y|-v|--|p|q|"
    assert tools.result(words, {"first": "a", "limit": None, "patterns": [], "loud": False}) == "a|--|"


@pytest.mark.parametrize(
    "given", [{"first": "--help"}, {"first": "-"}, {"limit": -5}, {"patterns": ["a", "-f"]}]
)
def test_an_argument_cannot_become_an_option(tools, words, given):
    report = tools.run(words, {"first": "a", **given})
    assert report.kind == "skill_error" and f"{next(iter(given))} must not start with -" in report.message


def test_a_whole_number_is_written_without_a_fraction(tools, words):
    assert tools.result(words, {"first": "a", "limit": 5.0}) == "a|--limit|5|--|"


def test_a_dash_is_fine_where_it_cannot_be_an_option(tools, words):
    assert tools.result(words, {"first": "a", "name": "-n", "paths": ["-rf"]}) == "a|--name=-n|--|-rf|"


@pytest.mark.parametrize(
    ("text", "cause"), [("a\0b", "NUL"), ("x" * 200_000, "too long")], ids=["nul", "long"]
)
def test_what_no_program_can_be_given_is_the_models_to_correct(tools, words, text, cause):
    report = tools.run(words, {"first": text})
    assert report.kind == "skill_error" and cause in report.message


def test_stdin_and_variables_carry_arguments_and_secrets(tools):
    script = 'printf \'{"token": "%s", "spare": "%s", "given": \' "$TOKEN" "$${SPARE-unset}"; cat; echo }'
    env = {"TOKEN": "${secrets.TOKEN}", "SPARE": "${secrets.SPARE}"}
    execute = command("sh", "-c", script, stdin="${args}", env=env, output="json")
    skill = tools.tool(execute | {"secrets": ["TOKEN"], "optional_secrets": ["SPARE"]}, {"text": TEXT})
    given = {"text": "é" * 300_000}  # more than a pipe holds, both ways
    result = tools.result(skill, given, secrets={"TOKEN": "t0ps3cret", "SPARE": ""})
    assert result == {"token": "t0ps3cret", "spare": "unset", "given": given}


@pytest.mark.parametrize(("effects", "unlisted"), [("once", "exception"), ("none", "skill_error")])
def test_only_listed_exit_codes_say_that_nothing_happened(tools, effects, unlisted):
    script = 'echo out; echo why >&2; [ "$1" = 9 ] && kill -9 $$; exit "$1"'
    codes = {"success_codes": [0, 1], "error_codes": [2], "retry_codes": [75]}
    skill = tools.tool(
        command("sh", "-c", script, "sh", "${args.code}", **codes), {"code": NUMBER}, effects=effects
    )
    reports = {code: tools.run(skill, {"code": code}) for code in (1, 2, 75, 3, 9)}
    kinds = {code: report.kind for code, report in reports.items()}
    assert kinds == {1: "result", 2: "skill_error", 75: "retry", 3: unlisted, 9: "exception"}
    assert (reports[3].message, reports[3].log) == ("sh exited with code 3: why", "why\n")
    assert "signal 9" in reports[9].message


def test_a_program_that_cannot_start_is_known_not_to_have_run(tools):
    report = tools.run(tools.tool(command("no-such-program"), effects="once"))
    assert report.kind == "retry" and "Install it" in report.message


@pytest.mark.skipif(not can_confine(), reason="needs Landlock")
def test_a_program_that_the_sandbox_shuts_out_is_known_not_to_have_run(tools, tmp_path):
    shut_out = write_files(tmp_path, WORDS) / "words.sh"
    shut_out.chmod(0o755)
    report = tools.run(tools.tool(command(str(shut_out)), effects="once"))
    assert report.kind == "retry" and "execute.read_paths" in report.message


def test_output_is_bounded_and_must_be_json_if_it_says_so(tools):
    skill = tools.tool(
        command("${folder}/run", "${args.how}", output="json", max_output_bytes=1000),
        {"how": TEXT},
        files={"run": '#!/bin/sh\n[ "$1" = endless ] && exec yes\necho prose\n'},
    )
    for how, cause in (("endless", "more than 1,000 bytes"), ("prose", "is not JSON")):
        report = tools.run(skill, {"how": how})
        assert report.kind == "invalid_output" and cause in report.message


def test_a_call_does_not_wait_for_what_its_program_leaves_running(tools):
    assert tools.result(tools.tool(command("sh", "-c", "sleep 600 & echo done"))) == "done\n"


@pytest.mark.parametrize(
    ("execute", "cause"),
    [
        (command("${args.city}"), "no argument may choose"),
        (command("git log"), "there is no shell"),
        (command("./absent.sh"), "absent.sh is not in this folder"),
        (command("echo", "${args.cty}"), "did you mean ${args.city}?"),
        (command("echo", "${city}"), "write ${args.city}"),
        (command("echo", "${args.city"), "is not closed"),
        (command("head", "-n", 5), "put it in quotes"),
        (command("head", "-n", "${args.limit}"), "[brackets]"),
        (command("sh", "-ec", "echo ${args.city}"), "run by sh as code"),
        (command("bash", "-euo", "pipefail", "-c", "echo ${args.city}"), "run by bash as code"),
        (command("python3", "-W", "ignore", "-c", "print('${args.city}')"), "run by python3 as code"),
        (command("awk", "-F", ",", "/${args.city}/"), "run by awk as code"),
        (command("env", "LANG=C", "sh", "-c", "echo ${args.city}"), "run by sh as code"),
        (command("timeout", "5", "/bin/bash", "-c", "echo ${args.city}"), "run by bash as code"),
        (command("python3", "${args.city}"), "run by python3 as code"),
        (command("curl", "${secrets.TOKEN}", secrets=["TOKEN"]), "a command line is public"),
        (command("curl", "${args.password}"), "a command line is public"),
        (command("curl", "${args}"), "a command line is public"),
        (command("cat", stdin="${secrets.TOKEN}"), "add it to execute.secrets"),
        (command("cat", stdin="${args.city} ${args.limit}"), "may be missing"),
        (command("ls", env={"PATH": "${args.city}"}), "choose the program"),
        (command("ls", cwd="${args.city}"), "takes no argument"),
        (command("ls", error_codes=[0]), "two meanings"),
        (command("ls", entry="run.py"), "belongs to `runtime: python`"),
        (command("ls", stdn="x"), "did you mean stdin?"),
    ],
)
def test_a_template_is_checked_at_publish(tools, execute, cause):
    fields = {"city": TEXT, "limit": NUMBER, "password": {"type": "string", "writeOnly": True}}
    assert cause in tools.refusal(execute, fields, ["limit"])


@pytest.mark.parametrize(
    "argv",
    [
        ["bash", "-o", "pipefail", "-c", 'echo "$1"', "bash", "${args.city}"],
        ["python3", "report.py", "-c", "${args.city}"],
        ["grep", "bash", "${args.city}"],
        ["grep", "node", "-r", "${args.city}"],
    ],
)
def test_an_argument_that_is_no_code_may_follow_an_interpreter(tools, argv):
    assert list(tools.tool(command(*argv), {"city": TEXT}).manifest.execute.argv) == argv


def test_an_unknown_placeholder_is_reported_with_its_line(tools, tmp_path):
    manifest = """\
        name: greet
        version: 1.0.0
        description: Greets.
        input_schema: {type: object}
        execute:
          runtime: command
          argv:
            - echo
            - ${args.name}
        """
    with pytest.raises(Exception, match=r"skill\.yaml:9: execute\.argv\[1\]: \$\{args\.name\} is unknown"):
        tools.load(write_files(tmp_path, {"skill.yaml": manifest}))


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["curl", "-d"], "@file"),
        (["timeout", "5", "curl", "-d"], "@file"),
        (["less"], "+q"),
        (["find", "--", "."], "-print"),
    ],
)
def test_a_value_cannot_start_with_a_known_programs_own_syntax(tools, words, value):
    fields = {"text": {"type": "string"}}
    report = tools.run(
        tools.tool({"runtime": "command", "argv": [*words, "${args.text}"]}, fields), {"text": value}
    )
    assert report.kind == "skill_error" and f"text must not start with {value[0]}" in report.message
    echo = tools.tool({"runtime": "command", "argv": ["echo", "--", *words, "${args.text}"]}, fields)
    assert tools.result(echo, {"text": value}).endswith(f" {value}\n")
