"""A trained and calibrated estimator, and its folder on disk."""

import dataclasses
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sct import model_files
from sct.qc.calibration import LEAST_ALARMS, Calibration
from sct.qc.cascade import CLASSES, Cascade, Stage
from sct.qc.voxel_map import VoxelMap

TASK = "quality_control"
Method = Cascade | VoxelMap
METHODS: dict[str, type[Method]] = {"cascade": Cascade, "map": VoxelMap}


@dataclass(frozen=True, eq=False)
class Estimator:
    method: Method
    spacing_mm: tuple[float, float]  # the range of spacings within a slice that it learned from
    calibration: Calibration
    provenance: dict[str, Any]  # `trained_on` and `phantoms`
    params: Any = dataclasses.field(repr=False)
    known: np.ndarray = dataclasses.field(repr=False)  # a description of each training slice


def save_estimator(estimator: Estimator, folder: Path) -> None:
    card = {
        "method": next(
            name for name, kind in METHODS.items() if isinstance(estimator.method, kind)
        ),
        "settings": dataclasses.asdict(estimator.method),
        "spacing_mm": estimator.spacing_mm,
        "calibration": dataclasses.asdict(estimator.calibration),
        "provenance": estimator.provenance,
    }
    model_files.write(folder, TASK, card, {"params": estimator.params, "known": estimator.known})


def load_estimator(path: str | PathLike[str]) -> Estimator:
    """Opens a quality-control run or its `model/` folder. Nothing in either is executed."""
    with model_files.opened(path, TASK) as (card, arrays):
        model_files.validate_geometry(card["settings"]["extent"], card["spacing_mm"])
        method = model_files.validate_value("settings", card["settings"], METHODS[card["method"]])
        calibration = model_files.validate_value("calibration", card["calibration"], Calibration)
        required = {*LEAST_ALARMS, *(["network"] if isinstance(method, VoxelMap) else [])}
        for name in required:
            calibration.get_threshold(name)
        if calibration.factor < 1 or not calibration.cap_hu:
            raise ValueError("calibration.factor must be at least 1, and cap_hu above 0")
        _validate_weights(method, arrays["params"])
        provenance = {"generators": [], **card["provenance"]}
        return Estimator(method, tuple(card["spacing_mm"]), calibration, provenance, **arrays)


def _validate_weights(method: Method, params: Any) -> None:
    if isinstance(method, VoxelMap):
        model_files.validate_params(params, method.init, is_stacked=True)
    elif len(method.bins) != CLASSES or list(method.bins) != sorted(method.bins):
        raise ValueError(f"bins={method.bins} must be {CLASSES} ascending values")
    else:
        init = Stage(method.network(CLASSES)).init
        model_files.validate_params(params["classifier"], init, is_stacked=True)
