"""What is measured. Every answer is checked, so a system that fails fast cannot look fast."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from benchmarks.peers import IN_FLIGHT, Calls
from skillyard.errors import SkillyardError

ROWS = ("single", "chain", "throughput")

Call = Callable[[int], object]


@dataclass(frozen=True)
class Sample:
    """One row of one round."""

    figure: float  # the median in milliseconds or, for throughput, calls a second
    latencies: list[float]  # milliseconds


def measure(row: str, calls: Calls, seconds: float) -> Sample | None:
    """None where the system cannot run the row."""
    call = calls.chain if row == "chain" else calls.single
    if call is None:
        return None
    threads = IN_FLIGHT if row == "throughput" else 1
    # The same threads warm up and are measured, because some clients connect once in each.
    with ThreadPoolExecutor(threads) as pool:

        def run(duration: float) -> list[float]:
            end = time.perf_counter() + duration
            loops = [pool.submit(_repeat, call, end) for _ in range(threads)]
            return [latency for loop in loops for latency in loop.result()]

        run(0)  # The first call may load code for longer than the whole warm-up.
        run(seconds / 3)
        began = time.perf_counter()
        latencies = run(seconds)
        elapsed = time.perf_counter() - began
    return Sample(len(latencies) / elapsed if row == "throughput" else median(latencies), latencies)


def best(row: str, samples: dict[str, Sample]) -> str:
    choose = max if row == "throughput" else min
    return choose(samples, key=lambda name: samples[name].figure)


def _repeat(call: Call, end: float) -> list[float]:
    latencies: list[float] = []
    while not latencies or time.perf_counter() < end:
        n = len(latencies)
        began = time.perf_counter()
        answer = call(n)
        latencies.append((time.perf_counter() - began) * 1000)
        if answer != n:
            raise SkillyardError(f"A call answered {answer!r} instead of {n}.")
    return latencies
