"""A run's folder: its lock, its config and its record of training."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sct.config import flatten, get_defaults, validate_values
from sct.errors import InputError, about
from sct.io.files import (
    STAGING_PREFIX,
    UNWRITABLE,
    is_system_file,
    read_json,
    remove_partial,
    require_format,
    wrap_schema_errors,
    write_json,
    write_text,
)

FORMAT = 3
# By format and family, the keys that it added, with the values under which earlier runs trained.
ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "gan": {"train": {"precision": "float32", "batch": 1}},
        "unet": {
            "train": {"precision": "float32", "weight_decay": 0.02},
            "model": {"logarithm": False},
        },
        "qc": {"train": {"precision": "float32"}},
    },
    3: {"unet": {"model": {"norm": False, "histogram": False}}},
}
LOCK, MADE = ".lock", "made"
Record = dict[str, Any]
Curves = dict[str, list[float]]  # each loss by step


@dataclass(frozen=True)
class Run:
    folder: Path

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"{self.folder}: another process is working in this run") from None
        except OSError as error:
            raise InputError(f"{self.folder}{UNWRITABLE}{error.strerror}") from error
        with lock:
            remove_partial(self.folder)
            new = self._list_names() == [LOCK]
            try:
                yield
            except InputError:
                # Nothing was trained, so leave the folder free for a corrected command.
                if new and not (self / "metrics.jsonl").exists():
                    self._clear()
                raise

    def _list_names(self) -> list[str]:
        return [path.name for path in self.folder.glob("*") if not is_system_file(path)]

    def _clear(self) -> None:
        for name in (MADE, "cache", "checkpoints", "tensorboard"):
            shutil.rmtree(self / name, ignore_errors=True)
        for name in ("plan.json", "split.json", "config.json"):
            (self / name).unlink(missing_ok=True)

    @property
    def started(self) -> bool:
        return (self / "config.json").exists()

    def config(self) -> dict[str, Any]:
        if not self.started:
            raise InputError(f"{self.folder}: not a run's folder, since it has no config.json")
        path = self / "config.json"
        config = read_json(path, "format", "family")
        require_format(self.folder, version := config.pop("format", None), FORMAT)
        with wrap_schema_errors(path), about(f"{path}: damaged"):
            for later in range(version + 1, FORMAT + 1):
                for section, values in ADDED[later].get(config["family"], {}).items():
                    config[section] |= values
            validate_values(flatten(config), get_defaults(flatten(config)))
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_json(self / "config.json", {"format": FORMAT, **config})

    def require_compatible(self, config: Mapping[str, Any]) -> None:
        """Refuses a folder that holds other files, or a run with another config."""
        if not self.started:
            names = self._list_names()
            # Only a folder that has been locked can hold images that an earlier try made.
            ours = (LOCK, MADE) if (self / LOCK).exists() else ()
            if any(name not in ours and not name.startswith(STAGING_PREFIX) for name in names):
                raise InputError(
                    f"{self.folder}: is not empty and not a run; choose another folder"
                )
            return
        old, new = flatten(self.config()), flatten(config)
        if old.get("family") != new["family"]:
            raise InputError(f"{self.folder}: holds another kind of run; choose another --workdir")
        differences = [
            f"{key} was {old.get(key)!r} and is now {value!r}"
            for key, value in new.items()
            if (value < old[key] if key == "train.epochs" else value != old.get(key))
        ]
        if differences:
            raise InputError(
                f"{self.folder}: holds a run with another config: {'; '.join(differences)}. "
                "Only train.epochs may grow; choose another --workdir"
            )

    def records(self) -> list[Record]:
        """The lines of metrics.jsonl, one per checkpoint."""
        path = self / "metrics.jsonl"
        if not path.exists():
            return []
        with wrap_schema_errors(path):
            records = list(map(json.loads, path.read_bytes().splitlines()))
            if [record["checkpoint"] for record in records] != list(
                range(1, max(1, len(records)) + 1)
            ):
                raise ValueError("expected one line for each checkpoint")
        return records

    def add_record(self, record: Record, curves: Curves) -> None:
        """It replaces any that a killed run wrote for this checkpoint or a later one."""
        write_json(self.step_losses(record["checkpoint"]), curves)
        records = [*self.records()[: record["checkpoint"] - 1], record]
        write_text(self / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in records))

    def read_step_losses(self, checkpoint: int) -> Curves:
        with wrap_schema_errors(path := self.step_losses(checkpoint)):
            return {name: list(map(float, values)) for name, values in read_json(path).items()}

    def step_losses(self, checkpoint: int) -> Path:
        """The file with the losses of every step since the checkpoint before."""
        return self / "losses" / f"{checkpoint:04}.json"
