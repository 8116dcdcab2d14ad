"""A trained generator with all that inference needs, and its folder on disk."""

import dataclasses
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sct import model_files, ops
from sct.errors import InputError
from sct.models.architecture import Architecture
from sct.preprocessing.padding import MIN_SIDE, Size
from sct.translation.regression import Regressor

TASK = "translation"


@dataclass(frozen=True, eq=False)
class Model:
    architecture: Architecture | Regressor
    extent: Size  # what slices were padded to in training
    spacing_mm: tuple[float, float]  # the range of spacings within a slice that it learned from
    provenance: dict[str, Any]  # `trained_on`, `phantoms`, `checkpoint`, `weights_sha256`
    params: Any = dataclasses.field(repr=False)

    @property
    def source(self) -> str:
        """What it translates: cbct or mr."""
        return self.architecture.source if isinstance(self.architecture, Regressor) else "cbct"


def save_model(model: Model, folder: Path) -> None:
    card = {
        "family": "unet" if isinstance(model.architecture, Regressor) else "gan",
        "architecture": dataclasses.asdict(model.architecture),
        "extent": model.extent,
        "spacing_mm": model.spacing_mm,
        "provenance": model.provenance,
    }
    model_files.write(folder, TASK, card, model.params)


def load_model(path: str | PathLike[str], precision: str = "float32") -> Model:
    """Opens a run's folder or its `model/` folder. Nothing in either is executed."""
    if precision not in ("float32", "bfloat16"):
        raise InputError(f"the precision must be float32 or bfloat16, not {precision!r}")
    with model_files.opened(path, TASK) as (card, params):
        model_files.validate_geometry(card["extent"], card["spacing_mm"])
        family = {"gan": Architecture, "unet": Regressor}[card["family"]]
        architecture = model_files.validate_value("architecture", card["architecture"], family)
        _validate_weights(architecture, params)
        geometry = tuple(card["extent"]), tuple(card["spacing_mm"])
        return Model(
            architecture, *geometry, card["provenance"], ops.in_precision(params, precision)
        )


def _validate_weights(architecture: Architecture | Regressor, params: Any) -> None:
    if architecture.blocks > len(jax.tree.leaves(params)):
        raise ValueError(f"blocks={architecture.blocks} exceeds the number of arrays")
    if isinstance(architecture, Architecture):
        generator = architecture.build_generator()
        image = np.zeros((1, MIN_SIDE, MIN_SIDE, 1), np.float32)
        model_files.validate_params(params, lambda key: generator.init(key, image)["params"])
        return
    if architecture.source not in ("cbct", "mr") or set(params) != set(architecture.planes):
        raise ValueError(f"source={architecture.source!r} or voting does not match the weights")
    model_files.validate_params(params["axial"], architecture.init)
