"""What an estimator's networks say about a stack."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    mae_hu: np.ndarray  # by kept slice
    error_hu: np.ndarray | None = None  # by voxel
    evidence: np.ndarray | None = None  # by kept slice and kind of failure, as a logit
