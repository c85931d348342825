"""Shapes of real work, each beside the least that it could cost. Both are measured in turn, so drift cancels."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from benchmarks.catalogue import call_small, separate_builds
from benchmarks.peers import Place
from benchmarks.peers.skillyard import stack
from benchmarks.skills.large import value_of
from skillyard import AsyncClient
from skillyard.errors import SkillyardError
from skillyard.testing.cluster import Cluster

_SKILLS, _LARGE_BYTES, _BURST = 150, 5_000_000, 500


@dataclass(frozen=True)
class Pair:
    """Milliseconds for the shape, and for what it is measured against."""

    shape: float
    baseline: float


def turn(place: Place, seconds: float) -> Pair:
    """The README's turn (open a request, run one `once` tool call), against a warm call."""
    with stack(place) as cluster:
        client = cluster.client()
        session = client.session(user_id="u-17")

        def take_turn(n: int) -> int:
            function = {"name": "send", "arguments": json.dumps({"n": n})}
            asked = [{"id": f"call_{n}", "type": "function", "function": function}]
            [message] = session.request(max_calls=5).run(asked)
            return int(message["content"])

        return _alternate(take_turn, lambda n: client.call("noop", n=n), seconds)


def catalogue(place: Place, seconds: float) -> Pair:
    """150 small `@skill`s in turn, against a warm call."""
    with stack(place) as cluster:
        client = cluster.client()
        client.publish(separate_builds(place, _SKILLS))

        def call_next(n: int) -> int:
            call_small(client, n % _SKILLS)
            return n

        for n in range(_SKILLS):
            call_next(n)
        return _alternate(call_next, lambda n: client.call("noop", n=n), seconds)


def large(place: Place, seconds: float) -> Pair:
    """A parent that reads a child's 5 MB result, against building, dumping and loading it in one process."""
    rows = len(value_of("rows", _LARGE_BYTES))

    def in_one_process(n: int) -> int:
        return n + len(json.loads(json.dumps(value_of("rows", _LARGE_BYTES)))) - rows

    with stack(place) as cluster:
        client = cluster.client()
        return _alternate(
            lambda n: n + client.call("count_rows", size=_LARGE_BYTES) - rows, in_one_process, seconds
        )


def burst(place: Place, seconds: float) -> Pair:
    """500 calls that wait 2 s, with every runner to be forked, against the same on warm runners."""
    with stack(place, concurrency=_BURST) as cluster:
        return cold_and_warm_burst(cluster)


def cold_and_warm_burst(cluster: Cluster) -> Pair:
    async def nap_at_once() -> float:
        async with AsyncClient(cluster.url, cluster.api_key) as client:
            began = time.perf_counter()
            await asyncio.gather(*(client.call("nap", seconds=2) for _ in range(_BURST)))
            return (time.perf_counter() - began) * 1000

    cluster.client().call("nap", seconds=0)
    # The first burst reuses some runners, so the second still forks. Only the third is wholly warm.
    cold, _, warm = (asyncio.run(nap_at_once()) for _ in range(3))
    return Pair(cold, warm)


SHAPES = {shape.__name__: shape for shape in (turn, catalogue, large, burst)}


def _alternate(shape: Callable[[int], int], baseline: Callable[[int], int], seconds: float) -> Pair:
    """Each gives back its number, so that one that fails fast cannot look fast. The first third warms up."""
    pairs: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while len(pairs) < 6 or time.perf_counter() < end:
        pairs.append((_milliseconds(shape, len(pairs)), _milliseconds(baseline, len(pairs))))
    return Pair(*map(median, zip(*pairs[len(pairs) // 3 :], strict=True)))


def _milliseconds(action: Callable[[int], int], n: int) -> float:
    began = time.perf_counter()
    if (answer := action(n)) != n:
        raise SkillyardError(f"A call answered {answer!r} instead of {n}.")
    return (time.perf_counter() - began) * 1000
