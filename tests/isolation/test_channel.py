"""Whatever a skill writes on its runner's channel costs that call, and no more."""

import asyncio
import json
import random

import pytest

from skillyard.common import large
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation import sandboxed

WRITER = """
    import struct
    def run(ctx, raw="", message=None, payload="", sizes=None, token=None, times=1):
        data = raw.encode("latin-1")
        if message is not None:
            message, payload = message.encode("latin-1"), payload.encode("latin-1")
            sizes = sizes or (len(message), len(payload))
            data += struct.pack("!16sII", token.encode() if token else ctx._link.token, *sizes) + message + payload
        ctx._link._channel._socket.sendall(data * times)
        return "honest"
"""
RESULT = '{"report": {"kind": "result"}}'


@pytest.fixture(scope="module")
def writer(pool):
    return pool.skill(WRITER)


@pytest.mark.parametrize(
    "arguments",
    [
        {"raw": "x"},
        {"message": RESULT, "payload": "1", "token": "another attempt"},
        {"message": RESULT, "sizes": [len(RESULT), 2**32 - 1]},
        {"message": "[]"},
        {"message": "[" * 100_000},
        {"message": '{"report": {"kind": "stopped"}}'},
        {"message": '{"report": {"kind": "retry", "retry_after": NaN}}'},
        {"message": '{"request": 1}', "payload": "[]"},
        {"message": '{"request": 1}', "payload": '{"op": "\\ud800"}'},
        {"message": '{"request": 1}', "payload": "{}", "times": 1000},
    ],
)
def test_a_frame_outside_the_protocol_is_a_crash(pool, writer, arguments):
    report = pool.run(writer, arguments)
    assert report.kind == "crashed" and "garbage" in report.message
    assert pool.result(writer) == "honest"


@pytest.mark.parametrize(
    "payload", ["", "NaN", "1e999", '"\\ud800"', '"\xff"', "[" * 101 + "]" * 101, "9" * 5000]
)
def test_the_worker_checks_a_result_for_itself(pool, writer, payload):
    assert pool.run(writer, {"message": RESULT, "payload": payload}).kind == "invalid_output"


def test_a_forged_early_report_does_not_spill_into_the_next_call(pool, writer):
    forged = {"message": '{"report": {"kind": "result"}, "reusable": false}', "payload": " [ 1 ] "}
    assert pool.run(writer, forged).result == "[1]"
    assert pool.result(writer) == "honest"


def test_seeded_mutations_of_valid_frames_always_end_in_a_sound_report(pool, writer):
    chance = random.Random(4)
    pieces = ["null", "true", "-1", "1e999", '"\\u0000"', '"\\udfff"', "[]", "{}", '"', ",", "\xff", ""]
    frames = [
        (RESULT, '{"a": [1, "b"]}'),
        (
            '{"report": {"kind": "retry", "message": "m", "retry_after": 1}, "peak": 1, "progress": {"a": 1}}',
            "",
        ),
        ('{"request": 0}', '{"op": "require", "action": "a"}'),
    ]

    def mutate(text):
        words = text.replace(",", " ,").replace("}", " }").split(" ")
        if chance.random() < 0.6:
            words[chance.randrange(len(words))] = chance.choice(pieces)
        return "".join(words)

    kinds = set()
    for _ in range(150):
        message, payload = map(mutate, chance.choice(frames))
        raw = chance.randbytes(chance.choice([0, 0, 0, 0, 5, 50])).decode("latin-1")
        report = pool.run(writer, {"raw": raw, "message": message, "payload": payload})
        kinds.add(report.kind)
        assert report.message == jsonvalues.storable(report.message)
        if report.kind == "result":
            assert jsonvalues.dumps(json.loads(report.result)) == report.result
    assert kinds == {"result", "retry", "invalid_output", "crashed"}
    assert pool.result(writer) == "honest"


def test_a_large_result_that_waits_for_its_turn_outlasts_the_skills_timeout(pool):
    skill = pool.skill("def run(ctx):\n    return 'x' * 3_000_000")
    pool.result(skill)

    async def behind_another():
        async with large.turn("another", 3_000_000, "recording"):
            attempt = asyncio.create_task(pool.attempt(skill, timeout=1.5))
            assert not (await asyncio.wait([attempt], timeout=2))[0]
        return await attempt

    assert len(pool.wait(behind_another()).result) == 3_000_002


def test_a_sender_that_stalls_in_a_large_payload_gives_up_its_turn(pool, writer, monkeypatch):
    monkeypatch.setattr(sandboxed, "_PAYLOAD_SECONDS", 0.2)
    report = pool.run(writer, {"message": RESULT, "sizes": [len(RESULT), 3_000_000]})
    assert report.kind == "crashed" and "garbage" in report.message
