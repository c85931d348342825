"""`skillyard replay` and `compare` run recorded calls on this machine, and change nothing on the server."""

import json

import pytest

from support.calls import Ledger, Skills, ended, submit
from support.forks import run_command
from support.skills import write_skill
from support.workflows import workflow

INVOICE = """
    import uuid
    number = ctx.step("number", lambda: uuid.uuid4().hex)
    visits = ctx.memory.get("visits", 0)
    ctx.memory.set("visits", visits + 1)
    ctx.spend("0.25")
    ctx.emit("working")
    price = ctx.call("rec_price", sku={sku})
    receipt = ctx.call("rec_charge", cents=price{cents}, number=number, pin="4711-0815")
    later = ctx.schedule("rec_charge", 86_400, cents=1, number=number)
    share = price // arguments["people"]{share}
    paper = ctx.files.save(number.encode(), name="invoice.txt")
    return dict(receipt=receipt, share=share, visits=visits, plan=ctx.context["plan"], later=later, paper=paper)
"""
USES = ["rec_price", "rec_charge"]
WITH_PIN = {
    "type": "object",
    "additionalProperties": True,
    "properties": {"pin": {"type": "string", "writeOnly": True}},
}


@pytest.fixture(scope="module")
def world(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    ledger = Ledger(folder / "ledger")

    def invoice(sku="arguments['sku']", cents="", share=""):
        return ledger.code(then=INVOICE.format(sku=sku, cents=cents, share=share))

    with Skills(cluster, folder) as skills:
        skills.add("rec_price", "def run(ctx, sku): return 100 * len(sku)")
        charge = ledger.code("{ctx.idempotency_key}", then="return ctx.call_id")
        skills.add("rec_charge", charge, effects="once", execute=ledger.access, input_schema=WITH_PIN)
        skills.add("rec_invoice", invoice(), uses=USES, retry={"attempts": 1})
    who = {"user_id": "rec_ann", "context": {"plan": "gold"}}
    orders = [{"sku": "tea", "people": people} for people in (0, 1, 7)]
    ledger.calls = [submit(cluster.http(), "rec_invoice", order, **who) for order in orders]
    ledger.invoice = invoice
    return ledger


def stored(cluster, world):
    """What belongs to these calls' user, with all that the charging service has seen."""
    mine = "SELECT id FROM calls WHERE user_id = 'rec_ann'"
    queries = [f"SELECT * FROM {table} WHERE call_id IN ({mine})" for table in ("steps", "chunks")]
    queries += [
        f"SELECT * FROM {table} WHERE user_id = 'rec_ann'" for table in ("calls", "requests", "files")
    ]
    queries.append("SELECT * FROM memories WHERE skill = 'rec_invoice'")
    return [sorted(map(repr, cluster.sql(query))) for query in queries], world.lines()


def typing(cluster, text, *command):
    return run_command(*command, env=cluster.env, typed=text)


def test_a_replay_gives_the_recorded_result_and_changes_nothing(cluster, world):
    before, call = stored(cluster, world), world.calls[2]
    replayed = cluster.cli("replay", call["id"])
    assert json.loads(replayed.stdout or "null") == call["result"], replayed.stderr
    assert "call rec_price: 300, from the record" in replayed.stderr
    assert stored(cluster, world) == before
    audited = "SELECT actor FROM history.audit WHERE action = 'read_recording' AND subject = %s"
    assert {"actor": "admin"} in cluster.sql(audited, [call["id"]])


def test_a_failure_stops_in_the_debugger_and_a_fix_can_be_tried(cluster, world, tmp_path):
    failed = world.calls[0]["id"]
    stopped = typing(cluster, "p price, arguments\nq\n", "replay", failed, "--pdb")
    assert stopped.returncode == 1 and "(300, {'sku': 'tea', 'people': 0})" in stopped.stdout
    assert "ZeroDivisionError" in stopped.stderr and "offline.py" not in stopped.stderr

    write_skill(tmp_path, "rec_invoice", world.invoice(share=" if arguments['people'] else 0"), uses=USES)
    fixed = cluster.cli("replay", failed, "--skills", tmp_path)
    assert json.loads(fixed.stdout)["share"] == 0

    write_skill(tmp_path, "rec_invoice", world.invoice(cents=" + 1"), uses=USES)
    strayed = typing(cluster, "p price + 5\nq\n", "replay", failed, "--skills", str(tmp_path), "--pdb")
    assert "That has effects, and is not on record" in strayed.stderr and "305" in strayed.stdout


def test_code_with_effects_of_its_own_runs_only_on_a_yes(cluster, world):
    charge, before = world.calls[1]["result"]["receipt"], world.lines()
    refused = typing(cluster, "\n", "replay", charge)
    assert refused.returncode == 1 and "effects: once" in refused.stderr and "writeOnly" in refused.stderr
    assert "Nothing was run" in cluster.cli("compare", "rec_charge", "1.0.0").stderr
    assert world.lines() == before
    assert typing(cluster, "y\n", "replay", charge).returncode == 0
    assert world.lines() == [*before, charge]


def test_a_record_takes_the_roles_for_both_code_and_values(cluster, world):
    path = f"/v1/calls/{world.calls[1]['id']}/recording"
    asked = {"kind": "step", "data": "number", "occurrence": 1}
    for roles, status in [
        (["publish"], 403),
        (["approve"], 403),
        (["publish", "call"], 404),
        (["publish", "approve"], 200),
    ]:
        http = cluster.http(cluster.key("rec_reader", roles=roles))
        assert [http.post(path).status_code, http.post(f"{path}/lookup", json=asked).status_code] == [
            status
        ] * 2
    # The right guess at a secret gets the same answer as a wrong one.
    number = http.post(f"{path}/lookup", json=asked).json()["value"]
    children = [
        ("rec_price", {"sku": "tea"}),
        ("rec_charge", {"cents": 300, "number": number, "pin": "4711-0815"}),
    ]
    lookups = [
        {"kind": "call", "data": [name, None, sent, None, None], "occurrence": 1} for name, sent in children
    ]
    assert [http.post(f"{path}/lookup", json=one).json()["found"] for one in lookups] == [True, False]


def test_compare_lists_what_differs_and_has_no_effect(cluster, world, tmp_path):
    rounded = world.invoice(sku="arguments['sku'].upper()", share=" + (price % arguments['people'] > 0)")
    folder = write_skill(tmp_path, "rec_invoice", rounded, uses=USES, version="1.1.0")
    assert cluster.cli("publish", folder, "--percent", "0").returncode == 0
    before = stored(cluster, world)
    compared = cluster.cli("compare", "rec_invoice", "1.1.0", "--last", "10")
    assert (compared.returncode, compared.stdout.splitlines()) == (
        1,
        [
            f'{world.calls[2]["id"]}  1.0.0  {{"sku":"tea","people":7}}',
            "  result.share: 42 -> 43",
            "",
            "rec_invoice 1.1.0: 1 of 3 recorded calls differ.",
        ],
    ), compared.stderr
    assert (
        cluster.cli("compare", "rec_invoice", "1.1.0", "--last", "1", "--ignore", "result.sh*").returncode
        == 0
    )

    for code, expected in [
        (world.invoice(cents=" * 2"), 'It calls rec_charge with {"cents":600'),
        ("def run(ctx, **_): return None", "It would no longer call rec_charge."),
        ("import os\ndef run(ctx, **_): os._exit(3)", "and now crashes."),
    ]:
        write_skill(tmp_path, "rec_invoice", code, uses=USES)
        assert expected in cluster.cli("compare", "rec_invoice", "--skills", tmp_path, "--last", "1").stdout
    assert stored(cluster, world) == before


def test_compare_sees_a_changed_default(cluster, http, tmp_path):
    def tip(default):
        schema = {"type": "object", "properties": {"percent": {"type": "integer", "default": default}}}
        return write_skill(tmp_path, "rec_tip", "def run(ctx, percent): return percent", input_schema=schema)

    cluster.publish(tip(15))
    left_out = submit(http, "rec_tip")
    submit(http, "rec_tip", {"percent": 10})
    assert cluster.cli("compare", "rec_tip", "--skills", tip(15)).returncode == 0
    first, change, _, total = cluster.cli("compare", "rec_tip", "--skills", tip(20)).stdout.splitlines()
    assert first.startswith(left_out["id"]) and total.endswith("1 of 2 recorded calls differ.")
    assert change == "  result: 15 -> 20"


def test_a_workflow_is_replayed_with_its_users_answer(cluster, world, http, tmp_path):
    steps = """
    - {id: size, ask: "How much?"}
    - {id: paid, call: rec_charge, with: {cents: "${steps.size}"}}
    - {id: end, return: "${[steps.size, steps.paid]}"}
    """
    (tmp_path / "skill.yaml").write_text(workflow("rec_flow", steps))
    cluster.publish(tmp_path)
    call = submit(http, "rec_flow")
    http.post(f"/v1/calls/{call['id']}/answer", json={"answer": "12"})
    result, before = ended(http, call)["result"], world.lines()
    replayed = cluster.cli("replay", call["id"])
    assert (json.loads(replayed.stdout or "null"), world.lines()) == (result, before), replayed.stderr
    assert result[0] == "12"


def test_the_code_gets_its_own_paths_and_secrets_and_none_of_the_operators(cluster, http, tmp_path):
    code = """
        import os
        def run(ctx, path):
            try:
                open(path, "w").close()
            except PermissionError:
                return [sorted({"CLOUD_TOKEN", "SKILLYARD_SECRET_REC_KEY"} & set(os.environ)), {more}]
    """
    (data := tmp_path / "data").mkdir()
    (data / "rate").write_text("7")
    reader = (
        f"def run(ctx): return [open({str(data / 'rate')!r}).read(), ctx.secret('REC_KEY') == 'sesame-42']"
    )
    with Skills(cluster, tmp_path / "published") as skills:
        skills.add("rec_rate", reader, execute={"read_paths": [str(data)], "optional_secrets": ["REC_KEY"]})
        skills.add("rec_nosy", code.replace("{more}", "None"))
    call = submit(http, "rec_nosy", {"path": str(mine := tmp_path / "mine")})
    env = {"CLOUD_TOKEN": "t", "SKILLYARD_SECRET_REC_KEY": "sesame-42"}
    replayed = cluster.cli("replay", call["id"], env=env)
    assert json.loads(replayed.stdout or "null") == call["result"] == [[], None], replayed.stderr

    write_skill(
        tmp_path / "new", "rec_nosy", code.replace("{more}", "ctx.call('rec_rate')"), uses=["rec_rate"]
    )
    compared = cluster.cli("compare", "rec_nosy", "--skills", tmp_path / "new", "--json", env=env)
    assert json.loads(compared.stdout)["calls"][0]["differences"] == ['result[1]: null -> ["7",true]']
    assert not mine.exists()


def test_a_models_program_is_replayed(cluster, world, http):
    code = (
        "import random\ncents = await rec_price(sku='tea')\n[await rec_charge(cents=cents), random.random()]"
    )
    call, before = submit(http, "skillyard_run_code", {"code": code}), world.lines()
    replayed = cluster.cli("replay", call["id"])
    assert (json.loads(replayed.stdout or "0"), world.lines()) == (call["result"], before), replayed.stderr


def test_a_command_and_an_http_skill_are_replayed_and_compared(cluster, http, tmp_path):
    def write(name, **execute):
        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
        manifest = {"name": name, "description": "Reads.", "effects": "none", "input_schema": schema}
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "skill.yaml").write_text(json.dumps(manifest | {"version": "1.0.0", "execute": execute}))

    write("rec_echo", runtime="command", argv=["echo", "${args.word}"])
    write("rec_get", runtime="http", method="GET", url=f"{cluster.url}/healthz", query={"q": "${args.word}"})
    cluster.publish(tmp_path)
    for name in ("rec_echo", "rec_get"):
        call = submit(http, name, {"word": "tea"})
        replayed = cluster.cli("replay", call["id"])
        assert json.loads(replayed.stdout or "0") == call["result"], replayed.stderr
    write("rec_echo", runtime="command", argv=["echo", "hot", "${args.word}"])
    assert r'"tea\n" -> "hot tea\n"' in cluster.cli("compare", "rec_echo", "--skills", tmp_path).stdout


def test_an_application_in_a_working_folder_is_imported_with_this_machines_secrets(cluster, world, tmp_path):
    (tmp_path / "pack.yaml").write_text("secrets: [REC_DSN]\nenv: {DSN: '${secrets.REC_DSN}'}")
    (tmp_path / "tools.py").write_text(
        "import os\nfrom skillyard import skill\nDSN = os.environ['DSN']\n"
        "@skill(effects='none')\ndef rec_price(sku: str) -> int:\n    'Gives a price.'\n    return len(DSN)\n"
    )
    priced = cluster.client().calls(skill="rec_price", user_id="rec_ann")[0].id
    replayed = cluster.cli(
        "replay", priced, "--skills", tmp_path, env={"SKILLYARD_SECRET_REC_DSN": "db://shop"}
    )
    assert replayed.stdout.strip() == "9", replayed.stderr
