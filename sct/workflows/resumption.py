"""The config and the input paths of a run that is resumed, possibly after it was moved."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sct.config import PATH_KEYS, flatten, get_defaults, load_config, read_config, shipped
from sct.errors import InputError
from sct.io.files import read_json, wrap_schema_errors, write_json
from sct.runs import Run

log = logging.getLogger(__name__)
# These tell the built-in configs apart. A release never changes their values in a config.
IDENTITY_KEYS = (
    *("family", "data.source", "model.estimator", "model.bins", "model.generator"),
    *("model.discriminator", "train.schedule"),
)
GAN_IDENTITY_KEYS = ("model.blocks",)
# A U-Net takes these from `model.pretrained`.
INHERITED_KEYS = ("fold", "logarithm", "norm", "histogram")


def resolve_config(name: str, overrides: Mapping[str, str], workdir: Path) -> dict[str, Any]:
    """Return the config to train with. A started run supplies each key that the user did not give.

    The user gives the `overrides`, the keys that identify a built-in config, and every key that a
    config file of their own changes.
    """
    run = Run(workdir.absolute())
    values = flatten(read_config(name).to_dict())
    defaults = get_defaults(values)
    given = {key for key, value in values.items() if value != defaults.get(key)} | set(overrides)
    stored = flatten(run.config()) if run.started else {}
    if stored.get("family") != values.get("family"):
        config = load_config(name, overrides).to_dict()
        if not run.started:
            _validate_effective(config, given, overrides)
        return config
    if not Path(name).is_file() and name in shipped():
        given = {
            *overrides,
            *IDENTITY_KEYS,
            *(GAN_IDENTITY_KEYS if values["family"] == "gan" else ()),
        }
    supplied = {key: stored[key] for key in values.keys() & stored.keys() - given}
    if changed := sorted(key for key, value in supplied.items() if value != values[key]):
        log.info("From the run's own config: %s", ", ".join(f"{k}={stored[k]}" for k in changed))
    return load_config(name, overrides, supplied).to_dict()


def relocate_inputs(run: Run, config: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Update the stored paths of inputs that have moved, and return `config` with the new ones.

    An input has moved if its stored path no longer exists. It is looked for where `config` says,
    and then relative to the run. A dataset must have all its recorded checksums there.
    """
    stored = run.config()
    result = {
        key: dict(x) if isinstance(x, Mapping) else x for key, x in (config or stored).items()
    }
    for key in PATH_KEYS:
        section, name = key.split(".")
        old = stored.get(section, {}).get(name)
        if not old or not Path(old).is_absolute() or name not in result.get(section, {}):
            continue
        requested = result[section][name]
        # A copy of the dataset can be verified, so the original need not be gone.
        if Path(old).exists() and (requested == old or section != "data"):
            continue
        candidates = _list_nearby_paths(run, Path(old)) if requested == old else [Path(requested)]
        for path in candidates:
            if (
                path.is_absolute()
                and path.is_dir()
                and (section != "data" or _move_plan(run, Path(old), path))
            ):
                log.info("%s has moved from %s to %s", key, old, path)
                stored[section][name] = result[section][name] = str(path)
                run.write_config(stored)
                break
    return result


def _list_nearby_paths(run: Run, old: Path) -> Iterator[Path]:
    """Yield each ending of `old` under each parent of the run, the nearest parent first."""
    for parent in run.folder.resolve().parents:
        for start in range(1, len(old.parts)):
            yield parent.joinpath(*old.parts[start:])


def _move_plan(run: Run, old: Path, new: Path) -> bool:
    """Rewrite plan.json for a dataset at `new`, and return whether its files are unchanged."""
    from sct.data.plan import Plan

    path = run / "plan.json"
    if not path.exists():
        return False
    with wrap_schema_errors(path):
        plan = Plan.from_json(read_json(path), run.folder)
    moved = plan.map_paths(lambda p: new / p.relative_to(old) if old in p.parents else p)
    if moved.list_changed_files(under=new):
        return False
    write_json(path, moved.to_json(run.folder))
    return True


def _validate_effective(
    config: Mapping[str, Any], given: set[str], overrides: Mapping[str, str]
) -> None:
    """Reject a key that the user gave for a new run, and that would have no effect."""
    values = flatten(config)
    conflicts = {
        "data.phantom_shape": values["data.root"] and "data.root",
        "model.dropout": values.get("model.discriminator") == "patchgan" and "the patchgan",
        "data.check": values.get("data.source", "cbct") != "cbct" and "this data.source",
    }
    for key, cause in conflicts.items():
        if cause and key in overrides and values[key] != "off":
            raise InputError(f"{key} has no effect with {cause}")
    if config["family"] == "unet" and (path := values["model.pretrained"]):
        from sct.translation.model import load_model

        architecture = load_model(path).architecture
        for name in INHERITED_KEYS:
            expected = values[f"model.{name}"]
            actual = getattr(architecture, name, expected)
            if f"model.{name}" in given and expected != actual and (name, expected) != ("fold", 0):
                raise InputError(
                    f"model.pretrained={path} has {name}={actual!r}, "
                    f"but the config has model.{name}={expected!r}"
                )
