"""The base config, and loading a config by name or path with overrides. See docs/reference.md."""

import ast
import difflib
import importlib.resources
import math
import runpy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sct.errors import InputError, about

HIGHER_IS_BETTER = ("psnr", "psnr_2023", "ssim", "ms_ssim", "paper.psnr", "paper.ssim")
LOWER_IS_BETTER = ("mae", "paper.mae", "paper.mse")
CHOICES = {
    "model.bins": ("quartiles", "cbct", "mr", "mixed"),
    "loss.penalty": ("mean", "sum"),
    "data.source": ("cbct", "mr", "simulated"),
    "data.check": ("exclude", "repair", "off"),
    "model.generator": ("fqga", "cyclegan", "cyclegan_m"),
    "model.discriminator": ("fqga", "patchgan"),
    "train.schedule": ("sem", "sem_twice", "shuffled"),
    "train.precision": ("float32", "bfloat16"),
    "select.metric": LOWER_IS_BETTER + HIGHER_IS_BETTER,
}
# Any other number must be finite and at least 0.
RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "seed": (lambda n: n < 2**31, "below 2^31"),
    "data.split": (
        lambda split: len(split) == 3 and min(split[:2]) >= 1,
        "three counts, such as (35,15,10), of which only the last may be 0",
    ),
    "data.phantom_shape": (
        lambda shape: len(shape) == 3 and min(shape[:2]) >= 16 and shape[2] >= 1,
        "three sizes, of which the first two are at least 16",
    ),
    "model.width": (lambda x: 0 < x <= 8, "above 0 and at most 8"),
    "model.dropout": (lambda x: x < 1, "below 1"),
    "model.members": (lambda n: 2 <= n <= 16, "2 to 16"),
    "model.levels": (lambda n: 1 <= n <= 6, "1 to 6"),
    "model.fold": (lambda n: n in (0, 1, 2, 4), "0, 1, 2 or 4"),
    "train.steps": (lambda n: n >= 1, "at least 1"),
    "train.patch": (lambda n: 16 <= n <= 1024, "16 to 1024"),
    "train.warp": (lambda x: x <= 1, "at most 1"),
    "data.folds": (lambda n: n != 1, "0, or at least 2"),
    "train.batch": (lambda n: 1 <= n <= 1024, "1 to 1024"),
    "train.planted": (lambda x: x < 1, "below 1"),
    "train.epochs": (lambda n: n >= 1, "at least 1"),
    "train.learning_rate": (lambda x: x > 0, "above 0"),
    "train.betas": (lambda b: len(b) == 2 and max(b) < 1, "two numbers below 1"),
}
PATH_KEYS = ("data.root", "data.second_root", "model.pretrained", "loss.estimator")
REQUIRED = "<required>"  # stands for a value that only the user knows
DATA = {"root": "", "description": "", "spacing_mm": 0.0, "phantom_shape": (64, 64, 16)}


def fqga() -> ConfigDict:
    """FQGA with one FQGA layer and the paired objective, for one epoch of SEM."""
    sections = {
        "family": "gan",
        "seed": 0,
        "data": {**DATA, "split": (35, 15, 10), "check": "exclude"},
        "model": {
            "generator": "fqga",
            "blocks": 1,
            "discriminator": "fqga",
            "width": 1.0,
            "dropout": 0.2,
        },
        "loss": {
            "adversarial": 1.0,
            "cycle": 10.0,
            "paired": 100.0,
            "identity": 0.0,
            "pool": 0,
            "predicted": 0.0,
            "estimator": "",
        },
        "train": {
            "schedule": "sem",
            "epochs": 1,
            "learning_rate": 2e-4,
            "betas": (0.5, 0.999),
            "keep_all": False,
            "batch": 1,
            "precision": "float32",
        },
        "select": {"metric": "mae"},
    }
    return ConfigDict(sections).lock()


def cyclegan() -> ConfigDict:
    """Zhu et al.'s networks and objective, for 200 shuffled epochs."""
    config = fqga()
    config.model.update(generator="cyclegan", blocks=9, discriminator="patchgan")
    config.loss.update(paired=0.0, identity=5.0, pool=50)
    config.train.update(schedule="shuffled", epochs=200)
    return config


def unet() -> ConfigDict:
    """A residual 2.5D U-Net that learns from registered pairs."""
    sections = {
        "family": "unet",
        "seed": 0,
        "data": {**DATA, "split": (900, 50, 50), "check": "exclude", "source": "cbct"},
        "model": {
            "width": 1.0,
            "levels": 4,
            "blocks": 1,
            "fold": 0,
            "voting": False,
            "flips": True,
            "logarithm": False,
            "norm": False,
            "histogram": False,
            "pretrained": "",
        },
        "train": {
            "epochs": 16,
            "steps": 256,
            "batch": 8,
            "patch": 48,
            "learning_rate": 6e-3,
            "weight_decay": 0.02,
            "warp": 0.0,
            "precision": "float32",
        },
    }
    return ConfigDict(sections).lock()


def cascade() -> ConfigDict:
    """The quality-control paper's five VGG-16 networks."""
    return _quality_control(
        model={"estimator": "cascade", "width": 1.0, "bins": "quartiles", "pretrained": ""},
        loss={"l1": 4e-4, "l2": 4e-4, "penalty": "mean"},
        train={"epochs": 12, "batch": 4, "learning_rate": 5e-5},
    )


def error_map() -> ConfigDict:
    """An ensemble of small networks that predict each voxel's error."""
    return _quality_control(
        model={"estimator": "map", "width": 1.0, "members": 4},
        train={"epochs": 30, "batch": 4, "learning_rate": 4e-3, "planted": 0.5},
    )


def _quality_control(**sections: Mapping[str, Any]) -> ConfigDict:
    data = {**DATA, "second_root": "", "split": (75, 10, 15), "folds": 0, "fold": 0}
    sections["train"] = {**sections["train"], "precision": "float32"}
    return ConfigDict({"family": "qc", "seed": 0, "data": data, **sections}).lock()


def shipped() -> dict[str, Path]:
    folder = importlib.resources.files("sct.configs")
    paths = sorted(Path(str(file)) for file in folder.iterdir())
    return {p.stem: p for p in paths if p.suffix == ".py" and not p.stem.startswith("_")}


def read_config(name: str) -> ConfigDict:
    """Return a built-in config or that of a Python file, not yet validated."""
    path = Path(name) if Path(name).is_file() else shipped().get(name)
    if path is None:
        raise InputError(f"{name}: no such config; give a file, or one of {', '.join(shipped())}")
    try:
        return ConfigDict(runpy.run_path(str(path))["get_config"]()).lock()
    except Exception as error:  # whatever the user's own code raises
        cause = str(error).splitlines()[0] if str(error) else ""
        raise InputError(f"{path}: get_config() failed: {type(error).__name__}: {cause}") from error


def get_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flattened base config of the family of the flattened config `values`."""
    bases = {"cascade": cascade, "map": error_map, "unet": unet}
    base = bases.get(values.get("model.estimator") or values.get("family", ""), fqga)
    return flatten(base().to_dict())


def load_config(
    name: str, overrides: Mapping[str, str] | None = None, stored: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Return a validated config.

    Args:
        name: A built-in config or a Python file.
        overrides: Values by dotted key, as typed on a command line.
        stored: Values by dotted key from a run, which replace those of `name`.
    """
    config = read_config(name)
    defaults = get_defaults(flatten(config.to_dict()))
    config.update_from_flattened_dict(stored or {})
    # These decide which other keys there are, so the base config sets them.
    fixed = {key: defaults[key] for key in ("family", "model.estimator") if key in defaults}
    for key, text in (overrides or {}).items():
        if key not in defaults:
            raise InputError(f"unknown config key {key}{_suggestion(key, defaults)}")
        with about(key):
            config.update_from_flattened_dict({key: _parse(text, defaults[key])})
    with about(Path(name).name):
        validate_values(flatten(config.to_dict()), defaults)
        if changed := [key for key, value in fixed.items() if config[key] != value]:
            raise InputError(f"{changed[0]} cannot be changed; start from another config")
        if config.data.get("fold", 0) >= max(1, config.data.get("folds", 0)):
            raise InputError("data.fold counts from 0, and must be below data.folds")
        if config.model.get("pretrained") == "imagenet" and config.model.width != 1:
            raise InputError("ImageNet weights need model.width=1")
        if bool(config.get("loss.predicted")) != bool(config.get("loss.estimator")):
            raise InputError("loss.predicted, a weight, and loss.estimator need each other")
        if config.data.get("source") == "simulated" and config.model.voting:
            raise InputError("model.voting needs whole volumes, and simulated pairs are thin slabs")
    for key in PATH_KEYS:
        if (path_text := config.get(key)) and (key, path_text) != ("model.pretrained", "imagenet"):
            config.update_from_flattened_dict({key: str(Path(path_text).expanduser().resolve())})
    return config


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Values by dotted key. Lists, which is how JSON stores tuples, become tuples."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {m}?" for m in difflib.get_close_matches(word, list(known), 1))


def _parse(text: str, default: Any) -> Any:
    if isinstance(default, str):
        return text
    try:
        value = ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError):
        value = None
    value = tuple(value) if isinstance(value, list) else value
    if not _same_type(value, default):
        raise InputError(f"expected a value like {default!r}, not {text!r}")
    return value


def _same_type(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        return isinstance(value, tuple) and all(_same_type(item, default[0]) for item in value)
    return type(value) is type(default) or (type(value), type(default)) == (int, float)


def validate_values(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for key in sorted(values.keys() ^ defaults.keys()):
        raise InputError(f"{'unknown' if key in values else 'missing'} config key {key}")
    for key, value in values.items():
        items = value if isinstance(value, tuple) else (value,)
        rule, wanted = RULES.get(key, (lambda _: True, ""))
        if not _same_type(value, defaults[key]):
            wanted = f"a value like {defaults[key]!r}"
        elif value == REQUIRED:
            raise InputError(f"give --config.{key}=VALUE")
        elif key in CHOICES and value not in CHOICES[key]:
            wanted = f"one of {', '.join(CHOICES[key])}"
        elif not all(isinstance(x, str) or 0 <= x < math.inf for x in items):
            wanted = "finite and not negative"
        elif rule(value):
            continue
        raise InputError(f"{key} must be {wanted}, not {value!r}")
