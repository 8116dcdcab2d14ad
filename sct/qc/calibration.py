"""Intervals and alarm levels, from patients whom the predicting network never trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

COVERAGE = 0.9
# Errors grow with the MAE, so misses are ratios. This keeps the ratio finite near 0.
FLOOR_HU = 5.0
# A sign raises a flag a margin above what this share of sound slices stay under.
SOUND_SHARE, ALARM_MARGIN = 0.98, 1.1
# The network also sees real failures in slices that count as sound. So that those don't dull it,
# a probability of one in three always raises a flag.
NETWORK_ALARM = -math.log(1 - 1 / 3)
# For a cohort that shows no spread in a sign, as single slices do in `jump`.
LEAST_ALARMS = {
    "jump": 0.9,
    "pattern": 0.5,
    "level": 0.5,
    "bone": 600.0,
    "anatomy": 1.0,
    "scan": 1.0,
}
# For an estimator that was calibrated without a bone threshold: the densest cortical bone.
DEFAULT_THRESHOLDS = {"bone": 1900.0}


@dataclass(frozen=True)
class Calibration:
    factor: float  # between a prediction and either end of its interval
    patients: int
    cap_hu: float  # the 95th percentile of the training slices' MAE, or the cascade's top bound
    alarms: Mapping[str, float]  # by sign

    def get_threshold(self, name: str) -> float:
        return {**DEFAULT_THRESHOLDS, **self.alarms}[name]

    def interval(self, mae_hu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = ((mae_hu + FLOOR_HU) * f - FLOOR_HU for f in (1 / self.factor, self.factor))
        return np.maximum(low, 0), high


def conformal_factor(true: Sequence[np.ndarray], predicted: Sequence[np.ndarray]) -> float:
    """Each sequence holds one array of slice MAEs per patient."""
    misses = [
        np.abs(np.log((t + FLOOR_HU) / (p + FLOOR_HU)))
        for t, p in zip(true, predicted, strict=True)
    ]
    # Patients, not slices, are exchangeable, and a new one may miss by more than any of these.
    level = 1 - (1 - COVERAGE) * len(misses) / (len(misses) + 1)
    return float(np.exp(quantile_by_patient(misses, level)))


def alarm_level(sign: str, scores: Sequence[np.ndarray]) -> float:
    """From one sign's scores on the sound slices of each patient."""
    level = ALARM_MARGIN * quantile_by_patient(scores, SOUND_SHARE)
    return min(level, NETWORK_ALARM) if sign == "network" else max(level, LEAST_ALARMS[sign])


def quantile_by_patient(values: Sequence[np.ndarray], level: float) -> float:
    """Every patient has the same weight, however many slices that is."""
    weights = np.concatenate([np.full(len(each), 1 / len(each)) for each in values])
    return float(np.quantile(np.concatenate(values), level, method="inverted_cdf", weights=weights))
