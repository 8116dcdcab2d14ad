"""Process-wide JAX settings."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import platformdirs
import threadpoolctl

# More threads than this would multiply the memory for little gain.
MAX_THREADS = 8


@functools.cache
def configure() -> None:
    """Keeps compiled programs on disk, and gives the two directions of a GAN a CPU device each.

    Call it before JAX first computes. The user's own settings take precedence.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError):  # a read-only home only costs compile time
            folder = platformdirs.user_cache_dir("sct", ensure_exists=True)
            jax.config.update("jax_compilation_cache_dir", folder)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.showwarning = functools.partial(_repair_cache, warnings.showwarning)
    chosen = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX is running: one device does both
            jax.config.update("jax_num_cpu_devices", 2)


def _repair_cache(
    show_warning: Callable[..., None], message: Any, *args: Any, **kwargs: Any
) -> None:
    """Delete a cache entry that JAX cannot read. JAX only warns, and never overwrites an entry."""
    pattern = r"Error reading persistent compilation cache entry for '([\w<>.-]+)'"
    if not (match := re.match(pattern, str(message))):
        return show_warning(message, *args, **kwargs)
    # The warning names the program and not the entry, so all that program's entries are deleted.
    for entry in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{match[1]}-*-cache"):
        with contextlib.suppress(OSError):
            entry.unlink()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def products(precision: str) -> contextlib.AbstractContextManager[Any]:
    """`highest` is float32, and `high` nearly so. A TPU's default, bfloat16, would shift HU."""
    return contextlib.nullcontext() if on_cpu() else jax.default_matmul_precision(precision)


def one_blas_thread() -> contextlib.AbstractContextManager[Any]:
    """NumPy's own threads spin while they wait for a core that XLA is using."""
    return _thread_pools().limit(limits=1, user_api="blas")


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def lanes() -> list[Any]:
    """The device of each program that inference runs at once.

    XLA spreads one program poorly over a CPU's cores, so each core runs its own. An accelerator
    takes two, so that it computes one while the host prepares the other.
    """
    return jax.local_devices()[:1] * cores() if on_cpu() else jax.local_devices() * 2


def host_threads() -> int:
    """How many threads prepare training data. A CPU that also trains has none to spare."""
    return 1 if on_cpu() else cores()


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, MAX_THREADS)
