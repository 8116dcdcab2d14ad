"""Several processes on one job, with one file system. All compute, and the first one writes.

Every process must make the same calls in the same order. A lone process just does the work.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sct.errors import InputError

Item = TypeVar("Item")

# XLA's limits on how long one CPU device waits for another. Ctrl-Z or a slow peer outlasts them.
PATIENCE = {
    f"xla_cpu_collective_{limit}_seconds": 10**6
    for limit in ("call_warn_stuck", "call_terminate_timeout", "timeout")
}


def join(hosts: str) -> None:
    """`hosts` is `auto`, on Slurm or a TPU pod, or `ADDRESS:PORT,COUNT,INDEX`."""
    given: dict[str, Any] = {}
    if hosts != "auto":
        match = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", hosts)
        if not match or int(match[3]) >= int(match[2]):
            raise InputError("--hosts takes auto, or ADDRESS:PORT,COUNT,INDEX with INDEX from 0")
        given = {"num_processes": int(match[2]), "process_id": int(match[3])}
        given |= dict.fromkeys(("coordinator_address", "coordinator_bind_address"), match[1])
    # Gloo greets on standard output, which is for results.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import jax

    from sct import backend

    backend.configure()
    # That service would swallow the signal with which a scheduler stops a job.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**given, shutdown_timeout_seconds=60)
    except ValueError as error:
        raise InputError(f"--hosts={hosts}: found no cluster ({error})") from error
    each(lambda: None)  # connects the processes while none is busy


def count() -> int:
    return sys.modules["jax"].process_count() if _joined() else 1


def index() -> int:
    return sys.modules["jax"].process_index() if _joined() else 0


def leads() -> bool:
    return index() == 0


def each(work: Callable[[], Any]) -> list[Any]:
    """Every process's result, which must be JSON. If one refuses its input, all do."""
    if count() == 1:
        return [work()]
    try:
        outcome = {"result": work()}
    except (InputError, OSError) as error:
        outcome = {"error": str(error)}
    outcomes = _gather(outcome)
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        raise InputError(errors[0])
    return [outcome["result"] for outcome in outcomes]


def by_leader(work: Callable[[], Any]) -> Any:
    """The others wait for the first process, and get its result."""
    return each(work if leads() else lambda: None)[0]


def share_out(items: Sequence[Item], work: Callable[[Item], Any]) -> list[Any]:
    """Every item's result, in order. Each process works on its share."""
    shares = each(lambda: [work(item) for item in items[index() :: count()]])
    return [shares[n % count()][n // count()] for n in range(len(items))]


def _joined() -> bool:
    """Asking must neither import JAX nor start it."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def replicated(tree: Any, mesh: Any) -> Any:
    """Arrays that are spread over `mesh`, whole on each of its devices."""
    return _replicator(mesh)(tree)


@functools.cache
def _replicator(mesh: Any) -> Any:
    import jax

    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.jit(lambda tree: tree, out_shardings=everywhere, compiler_options=PATIENCE)


def _gather(value: Any) -> list[Any]:
    import jax
    import numpy as np

    mesh = jax.sharding.Mesh([jax.local_devices(n)[0] for n in range(count())], ["process"])
    by_process = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("process"))

    def stacked(own: np.ndarray) -> np.ndarray:
        spread = jax.make_array_from_process_local_data(by_process, own[None])
        return np.asarray(replicated(spread, mesh))

    text = json.dumps(value).encode()
    # Each length is compiled, so round it up.
    length = 2 ** int(stacked(np.array(len(text), np.int32)).max()).bit_length()
    return [json.loads(row.tobytes()) for row in stacked(np.frombuffer(text.ljust(length), "u1"))]
