"""What the benchmarks share."""

import contextlib
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

# Returns the function to time, which returns how many items it did, and a result.
Setup = Callable[[Any], Callable[[], tuple[int, Any]]]
BYTES_PER_RSS = 1 if sys.platform == "darwin" else 1024


class Timing(NamedTuple):
    warm: float  # seconds per item
    cold: float  # seconds to the first result
    peak_gb: float
    result: Any  # the first


def side_by_side(setups: Sequence[Setup], argument: Any, repeats: int) -> list[Timing]:
    """Each in a process of its own. They take turns, so a busy machine slows them alike."""
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(_process()) for _ in setups]
        pairs = zip(sides, setups, strict=True)
        firsts = [side.submit(_start, setup, argument).result() for side, setup in pairs]
        rounds = [[side.submit(_repeat).result() for side in sides] for _ in range(repeats)]
    return [
        Timing(min(seconds for seconds, _ in turns), cold, turns[-1][1], result)
        for (cold, result), turns in zip(firsts, zip(*rounds, strict=True), strict=True)
    ]


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    with _process() as process:
        return process.submit(function, *args).result()


@contextlib.contextmanager
def _process() -> Iterator[ProcessPoolExecutor]:
    """With an empty compile cache."""
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        pool.submit(int).result()  # starts it now, with this environment
        yield pool


_work: list[Callable[[], tuple[int, Any]]] = []


def _start(setup: Setup, argument: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    _work.append(setup(argument))
    _, result = _work[0]()
    return time.perf_counter() - start, result


def _repeat() -> tuple[float, float]:
    start = time.perf_counter()
    count, _ = _work[0]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS
    return (time.perf_counter() - start) / count, peak / 1e9
