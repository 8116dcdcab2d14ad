"""A seeded split by patient that is balanced across centres."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sct.data.cases import Case
from sct.errors import InputError

log = logging.getLogger(__name__)
SIDES = ("train", "validation", "test")
MIN_PATIENTS = 3


@dataclass(frozen=True)
class Split:
    counts: Sequence[int]  # of the training, validation and test patients
    seed: int = 0
    # With folds, one of them is the test set, and the first two counts share out the rest.
    folds: int = 0
    fold: int = 0


def group_by_patient(cases: Sequence[Case], images: Mapping[Case, set[str]]) -> list[list[Case]]:
    """Cases that share an image are one patient. `images` holds the digests of each case's."""
    groups: list[tuple[set[str], list[Case]]] = []
    for case in cases:
        same = [group for group in groups if group[0] & images[case]]
        groups = [group for group in groups if not group[0] & images[case]]
        digests = images[case].union(*(group[0] for group in same))
        groups.append((digests, [*(c for group in same for c in group[1]), case]))
    return [members for _, members in groups]


def split_patients(patients: Sequence[list[Case]], split: Split) -> dict[str, list[Case]]:
    """The cases of each of `SIDES`, and as `unused` those left over."""
    if len(patients) < (least := max(MIN_PATIENTS, split.folds, 4 * bool(split.folds))):
        raise InputError(f"training needs at least {least} patients, and found {len(patients)}")
    rng = np.random.default_rng(split.seed)
    centres = defaultdict(list)
    for patient in sorted(patients, key=lambda patient: patient[0].id):
        centres[patient[0].centre].append(patient)
    # With each centre spread evenly over [0, 1], any stretch of the order is balanced.
    places = [
        ((rank + 0.5) / len(members), rng.random(), members[index])
        for members in centres.values()
        for rank, index in enumerate(rng.permutation(len(members)))
    ]
    order = [patient for *_, patient in sorted(places, key=lambda place: place[:2])]
    counts: Sequence[int]
    if split.folds:
        test = np.array_split(np.arange(len(order)), split.folds)[split.fold]
        order, rest = order[test[0] :] + order[: test[0]], len(order) - len(test)
        counts = [*_in_proportion(split.counts[:2], rest), len(test)]
    else:
        counts = _fit_counts(split.counts, len(order))
    sides = {}
    # Test patients come first, so they stay the same when the other counts change.
    for side, count in reversed(list(zip(SIDES, counts, strict=True))):
        sides[side], order = order[:count], order[count:]
    sides["unused"] = order
    return {s: [case for patient in sides[s] for case in patient] for s in (*SIDES, "unused")}


def _fit_counts(counts: Sequence[int], available: int) -> Sequence[int]:
    if sum(counts) <= available:
        return counts
    fitted = _in_proportion(counts, available)
    log.warning("Only %d patients for the split %s: scaled down to %s", available, counts, fitted)
    return fitted


def _in_proportion(counts: Sequence[int], total: int) -> tuple[int, ...]:
    fitted = [min(count, 1) for count in counts]
    while sum(fitted) < total:
        fitted[int(np.argmax(np.multiply(counts, total / sum(counts)) - fitted))] += 1
    return tuple(fitted)
