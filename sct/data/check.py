"""Data cleaning (sections 3.1 and 11 of the FQGA paper). See docs/data.md.

Densities of HU tell a CT from a CBCT. They cannot see order or identity, so anatomy is compared
too, and always against the pair's own alternatives, since real pairs may agree only weakly.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sct.data.cases import Case, find_cases
from sct.data.density import BIN_HU, GRID_HU, distance_hu, overlap
from sct.data.survey import Scan, Summary, survey
from sct.errors import InputError

MUSCLE = (GRID_HU >= 0) & (GRID_HU <= 80)
LEAST_OVERLAP = 0.35
FARTHEST_CBCT_HU = 700.0
RIVALS = 5  # how many of the most alike other scans are aligned and compared closely
SAME_SCAN = 1.5  # an agreement that only two scans of one patient reach: a correlation of 0.9
FAR_MM = 25.0
FLIPS = ("from feet to head", "from front to back", "from left to right")


@dataclass(frozen=True)
class Finding:
    id: str
    verdict: str  # ok, repairable or faulty
    reason: str
    repair: str = ""
    repaired: Case | None = None
    images_sound: bool = False  # though they are no pair
    slices: list[int] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        facts = {"id": self.id, "verdict": self.verdict, "reason": self.reason}
        return {**facts, "repair": self.repair or None, "anomalous_slices": self.slices}


@dataclass(frozen=True)
class Pair:
    """A case with its CBCT and CT the right way round."""

    case: Case
    cbct: Scan
    ct: Scan
    swapped: bool


def check_data_set(root: Path, reference: str | None = None) -> list[Finding]:
    cases = find_cases(root)
    summaries, problems = survey(cases)
    problems |= {c: f"has no {'CT' if c.source else 'CBCT'}" for c in summaries if not c.is_pair}
    findings = check_pairs({c: s for c, s in summaries.items() if c.is_pair}, reference)
    return [
        Finding(case.id, "faulty", problems[case]) if case in problems else findings[case]
        for case in cases
    ]


def check_pairs(
    summaries: Mapping[Case, Summary], reference: str | None = None
) -> dict[Case, Finding]:
    if not summaries:
        return {}
    usual_ct = _reference_density(summaries, reference)
    pairs = {case: _right_way_round(case, s, usual_ct) for case, s in summaries.items()}
    findings = {}
    for case, pair in pairs.items():
        finding = _judge(pair, [other for other in pairs.values() if other is not pair], usual_ct)
        if mismatch := summaries[case].mismatch:
            finding = Finding(case.id, "faulty", mismatch, images_sound=True)
        elif finding.verdict == "ok" and (odd := summaries[case].odd_slices):
            reason = f"the pair matches, but these slices are anomalous: {odd}"
            finding = replace(finding, reason=reason, slices=odd)
        findings[case] = finding
    return findings


def _muscle_peak(scan: Scan) -> float:
    """A calibrated CT has a narrow peak at muscle, which scatter shifts and smears."""
    return float(scan.density[MUSCLE].max())


def _reference_density(summaries: Mapping[Case, Summary], reference: str | None) -> np.ndarray:
    if reference is not None:
        for case, summary in summaries.items():
            if case.id == reference:
                return summary.scans["ct"].density
        raise InputError(f"the reference {reference} is not a readable pair of this data set")
    likelier = [max(s.scans.values(), key=_muscle_peak).density for s in summaries.values()]
    median = np.median(likelier, axis=0)
    return median / max(median.sum() * BIN_HU, 1e-9)


def _right_way_round(case: Case, summary: Summary, usual_ct: np.ndarray) -> Pair:
    cbct, ct = summary.scans["source"], summary.scans["ct"]
    closer = overlap(cbct.density, usual_ct) > overlap(ct.density, usual_ct)
    if closer and _muscle_peak(cbct) > max(1.2 * _muscle_peak(ct), 0.002):
        return Pair(replace(case, source=case.ct, ct=case.source), ct, cbct, True)
    return Pair(case, cbct, ct, False)


def _judge(pair: Pair, others: list[Pair], usual_ct: np.ndarray) -> Finding:
    name = pair.case.id
    if pair.cbct.digest == pair.ct.digest:
        return Finding(name, "faulty", "the CBCT and the CT are the same image")
    if pair.ct.offset:
        return Finding(
            name, "faulty", f"the CT is not in HU: it has an offset of {pair.ct.offset:+.0f}"
        )
    if (shared := overlap(pair.ct.density, usual_ct)) < LEAST_OVERLAP:
        return Finding(
            name, "faulty", f"the CT shares only {shared:.0%} of the reference's HU density"
        )
    if (distance := distance_hu(pair.cbct.density, usual_ct)) > FARTHEST_CBCT_HU:
        return Finding(
            name, "faulty", f"the CBCT's density is {distance:.0f} HU from the reference's"
        )
    finding = _compare_anatomy(pair, others)
    if not pair.swapped:
        return finding
    if finding.verdict == "faulty":
        return Finding(name, "faulty", f"the CBCT and the CT are swapped; {finding.reason}")
    reasons = ["the CBCT and the CT are swapped", *[finding.reason] * bool(finding.repair)]
    repair = "; ".join(filter(None, ["exchange the two files", finding.repair]))
    return Finding(name, "repairable", "; ".join(reasons), repair, finding.repaired or pair.case)


def _compare_anatomy(pair: Pair, others: list[Pair]) -> Finding:
    case, cbct, ct = pair.case, pair.cbct.sketch, pair.ct.sketch

    def unmatched(reason: str) -> Finding:
        return Finding(case.id, "faulty", reason, images_sound=True)

    own = cbct.best_agreement(ct, cbct.points_mm)
    flips = [cbct.best_agreement(ct, ct.flipped(cbct.points_mm, axis)) for axis in range(3)]
    shifts = FAR_MM * np.vstack([np.eye(3)[:2], -np.eye(3)[:2]])[:, :, None]
    displaced = max(cbct.agreement(ct, cbct.points_mm + shift) for shift in shifts)
    # Another fraction of this patient has the same CT, and is no rival.
    strangers = [other for other in others if other.ct.digest != pair.ct.digest]
    rivals = [
        (score, other)
        for score, other in _closest(pair.cbct, strangers, "ct")
        if _centred_agreement(pair.ct, other.ct) < SAME_SCAN
    ]
    rival_score = max([displaced, *(score for score, _ in rivals)])

    if _beats(max(flips), max(own, rival_score)):
        if axis := int(np.argmax(flips)):
            return unmatched(f"one image is mirrored {FLIPS[axis]}")
        role = "source" if pair.cbct.fits_mask_reversed else "ct"
        reason = "the CBCT and the CT have opposite slice orders"
        repair = f"reverse the slices of the {'CT' if role == 'ct' else 'CBCT'}"
        return Finding(case.id, "repairable", reason, repair, replace(case, reverse=role), True)
    if rivals and _beats(rivals[0][0], max(own, displaced)):
        other = rivals[0][1]
        theirs = other.cbct.sketch.best_agreement(other.ct.sketch, other.cbct.sketch.points_mm)
        in_place = cbct.best_agreement(other.ct.sketch, cbct.points_mm)
        if _beats(in_place, max(theirs, own, *(s for s, _ in rivals[1:]))):
            reason = (
                f"the CT is another patient's, and this patient's is filed under {other.case.id}"
            )
            repair = f"use the CT of {other.case.id}"
            return Finding(
                case.id, "repairable", reason, repair, replace(case, ct=other.case.ct), True
            )
    if own < rival_score + 0.05:
        return unmatched(
            "the CT matches the CBCT no better than another patient's or a shifted one"
        )
    if not _beats(own, rival_score):
        owners = _closest(pair.ct, others, "cbct")
        if owners and _beats(owners[0][0], own):
            return unmatched(f"the CT belongs to {owners[0][1].case.id}")
    return Finding(case.id, "ok", "the pair matches")


def _beats(score: float, alternative: float) -> bool:
    return score > 1.2 * alternative + 0.05


def _closest(scan: Scan, pairs: list[Pair], role: str) -> list[tuple[float, Pair]]:
    """The pairs whose `role` is most like `scan`, best first, with their agreement."""

    def roughly(pair: Pair) -> float:
        other = getattr(pair, role)
        return scan.sketch.agreement(other.sketch, _centred(scan, other))

    likeliest = sorted(pairs, key=roughly, reverse=True)[:RIVALS]
    scored = [(_centred_agreement(scan, getattr(pair, role)), pair) for pair in likeliest]
    return sorted(scored, key=lambda item: -item[0])


def _centred(scan: Scan, other: Scan) -> np.ndarray:
    """Patients lie anywhere in their own coordinates, so compare them middle to middle."""
    return scan.sketch.points_mm - scan.sketch.middle_mm + other.sketch.middle_mm


def _centred_agreement(scan: Scan, other: Scan) -> float:
    return scan.sketch.best_agreement(other.sketch, _centred(scan, other))
