"""A trained model's folder: weights, and a card that describes them. Opening it runs no code."""

import contextlib
import dataclasses
import hashlib
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from sct.errors import InputError
from sct.io.files import atomic, read_json, require_format, wrap_schema_errors, write_json
from sct.preprocessing.padding import MAX_SIDE

FORMAT = 2  # 1 lacks only keys that have defaults
TASKS = {"translation": "a translation model", "quality_control": "a quality-control model"}


def write(folder: Path, task: str, card: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    with atomic(folder) as staged:
        staged.mkdir()
        np.savez(staged / "weights.npz", **traverse_util.flatten_dict(arrays, sep="/"))
        digest = {"weights_sha256": _digest(staged / "weights.npz")}
        write_json(staged / "model.json", {"format": FORMAT, "task": task, **card, **digest})


@contextlib.contextmanager
def opened(path: str | PathLike[str], task: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the card and the arrays of a run's folder or of its `model/` folder."""
    folder = Path(path)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    if (folder / "model").is_dir():
        folder /= "model"
    elif not (folder / "model.json").exists():
        raise InputError(f"{folder}: holds no model; if its training was stopped, run it again")
    card, weights = read_json(folder / "model.json"), folder / "weights.npz"
    with wrap_schema_errors(folder / "model.json"):
        require_format(folder, card["format"], FORMAT)
        if card["task"] != task:
            raise InputError(f"{folder}: is {TASKS[card['task']]}, and this needs {TASKS[task]}")
        if not weights.is_file() or _digest(weights) != card["weights_sha256"]:
            raise InputError(f"{weights}: missing or damaged; its checksum does not match")
        with np.load(weights, allow_pickle=False) as arrays:
            validate_value("trained_on", card["provenance"]["trained_on"], str)
            validate_value("phantoms", card["provenance"]["phantoms"], bool)
            for key in ("cts", "generators"):
                validate_value(key, card["provenance"].get(key, []), tuple[str, ...])
            card["provenance"]["weights_sha256"] = card["weights_sha256"]
            yield card, traverse_util.unflatten_dict(dict(arrays), sep="/")


def validate_value(name: str, value: Any, expected: Any) -> Any:
    """Return a JSON `value` as the type `expected`, or raise `ValueError`.

    Args:
        name: The key, for the message.
        value: Every number in it must be finite and not negative.
        expected: A dataclass, a tuple or mapping type, `str`, `bool`, `int` or `float`.
    """
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if dataclasses.is_dataclass(expected) and isinstance(value, dict):
        hints = typing.get_type_hints(expected)
        fields = {key: validate_value(key, item, hints[key]) for key, item in value.items()}
        return typing.cast(Any, expected)(**fields)
    if origin is tuple and isinstance(value, list):
        types = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        if len(types) == len(value):
            return tuple(map(validate_value, [name] * len(value), value, types))
    if origin is Mapping and isinstance(value, dict):
        return {key: validate_value(key, item, arguments[1]) for key, item in value.items()}
    is_expected_type = type(value) is expected or (type(value), expected) == (int, float)
    if is_expected_type and (isinstance(value, str) or 0 <= value < math.inf):
        return value
    raise ValueError(f"{name}={value!r} is not a valid {getattr(expected, '__name__', expected)}")


def validate_geometry(extent: Any, spacing_mm: Any) -> None:
    """Raise `ValueError` unless these are a slice size in pixels and a range of pixel spacings."""
    finest, coarsest = validate_value("spacing_mm", spacing_mm, tuple[float, float])
    if not 0.05 <= finest <= coarsest <= 100:
        raise ValueError(f"spacing_mm={spacing_mm} is not a range within 0.05 to 100")
    if not all(1 <= n <= MAX_SIDE for n in validate_value("extent", extent, tuple[int, int])):
        raise ValueError(f"extent={extent} is not within 1 to {MAX_SIDE}")


def validate_params(params: Any, init: Callable[[Any], Any], is_stacked: bool = False) -> None:
    """Raise `ValueError` unless `params` has the shapes that `init(key)` gives.

    With `is_stacked`, each array has a leading axis of ensemble members.
    """
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    expected = jax.tree.map(lambda x: x.shape, jax.eval_shape(init, key))
    if jax.tree.map(lambda x: x.shape[int(is_stacked) :], params) != expected:
        raise ValueError("its architecture does not match the shapes in weights.npz")


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
