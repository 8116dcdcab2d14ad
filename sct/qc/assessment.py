"""From an estimator's prediction and the anomaly scores to slice flags and findings."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.qc import screens
from sct.qc.calibration import Calibration
from sct.qc.failures import KINDS
from sct.qc.prediction import Prediction
from sct.qc.stacks import Stack

REASONS = {
    "jump": "unlike its neighbours",
    "pattern": "a regular pattern, such as a checkerboard",
    "level": "soft tissue at unusual HU",
    "bone": "bone at unusually high HU",
    "anatomy": "unlike every training slice",
    "scan": "the scan is unlike the training set, so its predicted errors mean little",
}


@dataclass(frozen=True)
class Limits:
    review_hu: float | None = None  # flags a slice; by default the training set's 95th percentile
    fail_hu: float | None = None  # fails the scan; by default twice `review_hu`
    fail_share: float = 0.25  # of flagged slices, which fails the scan
    tolerance: float = 1.0  # a factor on the alarm level of every sign of failure

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0 and finite, not {value}")
        if self.fail_share > 1:
            raise InputError(f"fail_share is a share, so at most 1, not {self.fail_share}")


@dataclass(frozen=True)
class Slice:
    index: int
    mae_hu: float
    low_hu: float
    high_hu: float
    at_least: bool  # whether the estimator saturated
    reasons: tuple[str, ...]

    @property
    def flagged(self) -> bool:
        return bool(self.reasons)


def signs_of(stack: Stack, prediction: Prediction, known: np.ndarray) -> dict[str, np.ndarray]:
    """Each sign's score by slice. `known` describes the slices of other patients."""
    rows = screens.describe(stack)
    anatomy = screens.novelty(rows, known)
    signs = {
        "jump": screens.jumps(stack),
        "pattern": screens.patterns(stack),
        "level": screens.novelty(rows[:, screens.LEVELS], known[:, screens.LEVELS]),
        "bone": screens.score_bone_hu(stack),
        "anatomy": anatomy,
        "scan": np.full(len(rows), np.median(anatomy)),
    }
    if prediction.evidence is not None:
        signs["network"] = np.logaddexp(0, prediction.evidence.max(1))
    return signs


def flag_slices(
    indices: Iterable[int],
    prediction: Prediction,
    signs: Mapping[str, np.ndarray],
    calibration: Calibration,
    limits: Limits,
) -> list[Slice]:
    review_hu, fail_hu = limits_hu(calibration, limits)
    limit_hu, (low, high) = min(review_hu, fail_hu), calibration.interval(prediction.mae_hu)
    saturates = prediction.error_hu is None

    def one(at: int, index: int) -> Slice:
        mae_hu = float(prediction.mae_hu[at])
        at_least = saturates and mae_hu >= calibration.cap_hu
        reasons = [f"a predicted MAE of {limit_hu:.0f} HU or more"] * (mae_hu >= limit_hu)
        reasons = reasons or ["an error beyond the estimator's range"] * at_least
        for name, scores in signs.items():
            # Written so that a score of NaN raises a flag.
            if not scores[at] <= limits.tolerance * calibration.get_threshold(name):
                evidence = prediction.evidence
                seen = "" if evidence is None else f"looks like {KINDS[evidence[at].argmax()]}"
                reasons.append(REASONS.get(name, seen))
        return Slice(int(index), mae_hu, float(low[at]), float(high[at]), at_least, tuple(reasons))

    return list(itertools.starmap(one, enumerate(indices)))


def limits_hu(calibration: Calibration, limits: Limits) -> tuple[float, float]:
    review_hu = limits.review_hu or calibration.cap_hu
    return review_hu, limits.fail_hu or 2 * review_hu


def report_slices(
    slices: Sequence[Slice], calibration: Calibration, limits: Limits
) -> list[Finding]:
    """Return a finding for each kind of flag, and for each limit that fails the scan."""
    flagged = [each for each in slices if each.flagged]
    fail_hu = limits_hu(calibration, limits)[1]
    findings = []
    if len(flagged) >= limits.fail_share * len(slices):
        message = f"{len(flagged)} of {len(slices)} slices are flagged"
        findings.append(Finding(Code.FLAGGED_FRACTION, Severity.FAIL, message))
    if indices := [each.index for each in slices if each.mae_hu >= fail_hu]:
        message = f"{_format_slice_ranges(indices)}: a predicted MAE of {fail_hu:.0f} HU or more"
        findings.append(Finding(Code.PREDICTED_ERROR, Severity.FAIL, message))
    for reason in dict.fromkeys(reason for each in flagged for reason in each.reasons):
        indices = [each.index for each in flagged if reason in each.reasons]
        message = f"{_format_slice_ranges(indices)}: {reason}"
        findings.append(Finding(Code.FLAGGED_SLICES, Severity.REVIEW, message))
    return findings


def _format_slice_ranges(indices: Sequence[int]) -> str:
    """Such as "slices 3 to 5, 9"."""
    ordered = np.sort(indices)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    text = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"slice{'s' * (len(indices) > 1)} {text}"
