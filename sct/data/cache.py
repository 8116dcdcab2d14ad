"""Arrays that are made once and then mapped from files, so memory doesn't grow with patients."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from sct.io.files import atomic


def cached(
    cache: Path, key: object, make: Callable[[], Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Each mapped array holds a file open, so keep the result only while it is in use."""
    folder = cache / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    if not folder.exists():
        try:
            with atomic(folder, replace_folder=False) as staged:
                staged.mkdir()
                for name, array in make().items():
                    np.save(staged / name, array)
        except OSError:
            if not folder.exists():  # or else another thread or process was first
                raise
    return {
        file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.glob("[!.]*.npy")
    }
