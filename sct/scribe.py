"""Recording and saving a stage of training while the next one runs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from sct import hosts


class Scribe:
    """Does one job at a time, in the first process only. Leaving its block waits for the last."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        self._pool.shutdown()
        if not error:
            hosts.by_leader(self._wait)

    def start(self, job: Callable[..., None], *args: Any) -> None:
        hosts.by_leader(self._wait)
        if hosts.leads():
            self._job = self._pool.submit(job, *args)

    def checking(self, on_steps: Callable[[int], None]) -> Callable[[int], None]:
        """`on_steps`, which also raises a job's error rather than train on in vain."""

        def advance(steps: int) -> None:
            # Several processes must stop together, which they do before the next job.
            if self._job and self._job.done() and hosts.count() == 1:
                self._wait()
            on_steps(steps)

        return advance

    def _wait(self) -> None:
        if self._job:
            self._job.result()
