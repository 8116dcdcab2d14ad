"""Scoring an estimator on patients who have a real CT, beside two trivial predictors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from sct.findings import decide_verdict
from sct.qc import failures
from sct.qc.assessment import Limits, Slice, flag_slices, report_slices, signs_of
from sct.qc.estimator import Estimator
from sct.qc.stacks import Labelled, Stack

PERCENTILES = (5, 25, 50, 75, 95)
PREDICTORS = {
    "predicted_hu": "estimator",
    "median_hu": "training median",
    "position_hu": "slice position",
}
# A planted failure is judged on this many slices, in the middle of which it lies.
WINDOW = 5
# One patient's lists by slice: `true_hu`, `cap_hu` and `PREDICTORS`. Test patients have more.
Rows = dict[str, Any]


@dataclass(frozen=True)
class Baselines:
    median_hu: float
    by_position: Polynomial  # the logarithm of 1 + MAE, from the first slice at 0 to the last at 1

    @classmethod
    def fit(cls, maes: Sequence[np.ndarray]) -> "Baselines":
        positions, mae_hu = np.concatenate(list(map(_positions, maes))), np.concatenate(maes)
        degree = min(4, len(np.unique(positions)) - 1)
        return cls(
            float(np.median(mae_hu)), Polynomial.fit(positions, np.log1p(mae_hu), degree, (0, 1))
        )

    def rows(self, true_hu: np.ndarray, predicted_hu: np.ndarray, cap_hu: float) -> Rows:
        return {
            "true_hu": true_hu.tolist(),
            "predicted_hu": predicted_hu.tolist(),
            "median_hu": [self.median_hu] * len(true_hu),
            "position_hu": np.expm1(self.by_position(_positions(true_hu))).tolist(),
            "cap_hu": [cap_hu] * len(true_hu),
        }


def tested_rows(estimator: Estimator, patient: Labelled, baselines: Baselines) -> Rows:
    stack, true_hu = patient.stack, patient.mae_hu
    slices, calibration = _examine(estimator, stack), estimator.calibration
    return {
        **baselines.rows(true_hu, np.array([s.mae_hu for s in slices]), calibration.cap_hu),
        **{key: [getattr(s, key) for s in slices] for key in ("low_hu", "high_hu", "flagged")},
        "verdict": decide_verdict(report_slices(slices, calibration, Limits()), has_estimate=True),
        "planted": _planted(estimator, stack, slices),
    }


def deviations(patients: Mapping[str, Rows], key: str, saturated: bool) -> np.ndarray:
    """PD: the true MAE less the predicted one, for every slice."""
    cap_hu = column(patients, "cap_hu") if saturated else np.inf
    true, predicted = (np.minimum(column(patients, name), cap_hu) for name in ("true_hu", key))
    return np.asarray(true - predicted)


def column(patients: Mapping[str, Rows], key: str) -> np.ndarray:
    return np.concatenate([rows[key] for rows in patients.values()])


def summarise(patients: Mapping[str, Rows]) -> dict[str, Any]:
    def percentiles(pd: np.ndarray) -> dict[str, list[float]]:
        return {
            name: np.percentile(x, PERCENTILES).tolist()
            for name, x in (("pd", pd), ("apd", abs(pd)))
        }

    summary: dict[str, Any] = {
        scale: {
            name: percentiles(deviations(patients, key, scale == "saturated"))
            for key, name in PREDICTORS.items()
        }
        for scale in ("unsaturated", "saturated")
    }
    if all("verdict" in rows for rows in patients.values()):
        true, low, high = (column(patients, f"{name}_hu") for name in ("true", "low", "high"))
        sound = column(patients, "flagged")[true < column(patients, "median_hu")]
        summary |= {
            "coverage": float(np.mean((low <= true) & (true <= high))),
            "interval_width_hu": float(np.median(high - low)),
            "sound_unflagged": [int((~sound).sum()), len(sound)],
            "verdicts": dict(Counter(rows["verdict"] for rows in patients.values())),
            "planted": {
                kind: np.sum([rows["planted"][kind] for rows in patients.values()], 0).tolist()
                for kind in failures.FAILURES
            },
        }
    return summary | {"patients": dict(patients)}


def _positions(by_slice: np.ndarray) -> np.ndarray:
    return (np.arange(len(by_slice)) + 0.5) / len(by_slice)


def _examine(estimator: Estimator, stack: Stack, ignore: str = "") -> list[Slice]:
    prediction = estimator.method.predict(estimator.params, stack)
    signs = {k: v for k, v in signs_of(stack, prediction, estimator.known).items() if k != ignore}
    return flag_slices(stack.kept, prediction, signs, estimator.calibration, Limits())


def _planted(
    estimator: Estimator, stack: Stack, untouched: Sequence[Slice]
) -> dict[str, list[int]]:
    """By kind, how many failures were flagged in every slice that they changed, of how many.

    They go only where the untouched scan has no flag, so that a false alarm earns nothing.
    """
    rng, counts = (
        np.random.default_rng(len(untouched)),
        {kind: [0, 0] for kind in failures.FAILURES},
    )
    firsts = range(len(untouched) - WINDOW + 1)
    starts = [n for n in firsts if not any(s.flagged for s in untouched[n + 1 : n + WINDOW - 1])]
    for kind, make in failures.FAILURES.items() if starts else ():
        for size in failures.TEST_SIZES:
            chosen = stack.kept[rng.choice(starts) :][:WINDOW]
            sound, mask = stack.hu[chosen].astype(np.float32), stack.mask[chosen]
            reach, hu = slice(2, 3) if make is failures.odd_slice else slice(1, -1), sound.copy()
            site = failures.Site(sound[reach], mask[reach], stack.spacing_mm[1:].mean(), rng)
            hu[reach] = failures.plant(kind, site, size)
            if len(changed := np.flatnonzero((hu != sound).any((1, 2)))):
                # A few slices say nothing about the scan as a whole.
                found = _examine(
                    estimator, replace(stack, hu=hu, mask=mask, kept=np.arange(WINDOW)), "scan"
                )
                counts[kind][0] += all(found[n].flagged for n in changed)
                counts[kind][1] += 1
    return counts
