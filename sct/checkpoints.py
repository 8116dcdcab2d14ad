"""Numbered, checksummed checkpoints, on Orbax."""

import logging
import os
import re
import zlib
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from sct import hosts
from sct.errors import InputError
from sct.io.files import atomic, read_json, remove, write_json

ARRAYS, CHECKSUMS = "default", "checksums.json"

# Orbax logs routine events as warnings, and with a traceback each error that it also raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)


class Checkpoints:
    """One series of pytrees. They are stored as host arrays, so they open on any devices."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        self.folder, self._keep = folder.absolute(), keep

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, number: int, tree: Any) -> None:
        with atomic(self.folder / str(number)) as folder:
            try:
                _orbax().save(folder / ARRAYS, _by_path(jax.device_get(tree)))
            except ValueError as error:  # TensorStore's word for a full disk, among others
                code = re.search(r"os_error_code='(\d+)'", str(error))
                raise OSError(os.strerror(int(code[1])) if code else str(error)) from error
            files = (file for file in folder.rglob("*") if file.is_file())
            checksums = {file.relative_to(folder).as_posix(): _crc(file) for file in files}
            write_json(folder / CHECKSUMS, checksums)
        for older in self.numbers()[: -self._keep] if self._keep else ():
            remove(self.folder / str(older))

    def restore(self, number: int, like: Any) -> Any:
        """A pytree of NumPy arrays with the structure of `like`."""
        folder = self.folder / str(number)
        try:
            # Orbax reads changed bits without a word. A run of format 1 may lack the list.
            listed = read_json(folder / CHECKSUMS) if (folder / CHECKSUMS).exists() else {}
            if any(_crc(folder / name) != crc for name, crc in listed.items()):
                raise ValueError("a checksum does not match")
            arrays = _orbax().restore(folder / ARRAYS)
            return jax.tree.unflatten(jax.tree.structure(like), [arrays[k] for k in _by_path(like)])
        except Exception as error:  # Orbax and TensorStore raise every type, this one included
            raise InputError(
                f"{folder}: this checkpoint is damaged; restore it from a backup, or move it out "
                "of the run and repeat the command to go on without it"
            ) from error

    def drop_after(self, number: int) -> None:
        for later in reversed(self.numbers()):
            if later > number:
                remove(self.folder / str(later))


def _orbax() -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(hosts.index(), {hosts.index()})
    # Weights hardly compress, and trying takes most of the time.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}


def _crc(file: Path) -> int:
    return zlib.crc32(file.read_bytes())
