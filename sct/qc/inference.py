"""Checking one synthetic CT."""

import dataclasses
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sct.data.simulated import SIMULATED_CBCTS
from sct.findings import (
    Code,
    Finding,
    Severity,
    Verdict,
    decide_verdict,
    list_notes,
    list_reasons,
    serialize_findings,
)
from sct.imaging.inspection import inspect_sct
from sct.imaging.scan import Body
from sct.preprocessing.geometry import axial_axis, onto_grid, stored_slice_indices, to_axial
from sct.qc import screens
from sct.qc.assessment import Limits, Slice, flag_slices, limits_hu, report_slices, signs_of
from sct.qc.estimator import Estimator
from sct.qc.stacks import Stack
from sct.volume import Volume


@dataclass(frozen=True)
class Assessment:
    findings: list[Finding]
    slices: list[Slice]  # from the feet up, each with its index along the sCT's own axial axis
    limits: Limits
    mae_hu: float  # of the whole body
    mae_volume: Volume  # each slice filled with its predicted MAE, on the sCT's grid
    error_volume: Volume | None  # the predicted error of each voxel, if the estimator gives one
    body_indices: np.ndarray  # of `slices` in the cropped body

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(self.findings, has_estimate=True) or "review"

    @property
    def reasons(self) -> list[str]:
        return list_reasons(self.findings)

    @property
    def notes(self) -> list[str]:
        return list_notes(self.findings)

    def high_error_volume(self) -> Volume | None:
        """The voxels' errors if each slice's MAE lay at the top of its interval."""
        if (error := self.error_volume) is None:
            return None
        axis = axial_axis(error)
        factors = np.ones(error.data.shape[axis], np.float32)
        for each in self.slices:
            factors[each.index] = each.high_hu / max(each.mae_hu, 1e-3)
        return error.with_data(error.data * np.expand_dims(factors, tuple({0, 1, 2} - {axis})))

    def to_json(self) -> dict[str, Any]:
        slices = sorted(self.slices, key=lambda each: each.index)
        return {
            "verdict": self.verdict,
            "reasons": self.reasons,
            "mae_hu": self.mae_hu,
            "limits": dataclasses.asdict(self.limits),
            **serialize_findings(self.findings),
            "slices": [{**dataclasses.asdict(s), "flagged": s.flagged} for s in slices],
        }


def assess(
    estimator: Estimator, sct: Volume, mask: Volume | None = None, limits: Limits | None = None
) -> Assessment:
    """Predict the error of a synthetic CT from any source, and give a verdict.

    Args:
        estimator: From `load_estimator`.
        sct: In HU. One that sct made brings the findings of its translation.
        mask: The body. By default it is the one that was translated, or else it is computed.
        limits: The verdict's thresholds.
    """
    return assess_body(estimator, sct, *inspect_sct(sct, mask), limits or Limits())


def assess_body(
    estimator: Estimator, sct: Volume, body: Body, findings: Sequence[Finding], limits: Limits
) -> Assessment:
    """`body` and `findings` are the result of `inspect_sct`."""
    findings = [*findings, *_check_applicability(estimator, sct)]
    calibration = estimator.calibration
    spacing_mm = body.working_spacing(estimator.spacing_mm)
    stack = Stack.of(body, spacing_mm)
    prediction = estimator.method.predict(estimator.params, stack)
    signs = signs_of(stack, prediction, estimator.known)
    if spacing_mm:
        message = f"The error was predicted at {spacing_mm:.2f} mm, the estimator's pixel spacing."
        findings.append(Finding(Code.ESTIMATOR_SPACING, Severity.INFO, message))
        # Resampling would wipe out the finest patterns.
        own = dataclasses.replace(Stack.of(body, 0), kept=stack.kept)
        signs["pattern"] = np.maximum(signs["pattern"], screens.patterns(own))
    axial = to_axial(sct)
    places = stack.kept + round(np.linalg.solve(axial.affine, body.image.affine[:, 3])[0])
    slices = flag_slices(stored_slice_indices(sct)[places], prediction, signs, calibration, limits)
    gaps = np.flatnonzero(np.diff(stack.kept) > 1)
    slices = _flag(slices, {*gaps, *(gaps + 1)}, "beside slices that hold no body")
    if body.offset:
        reason = f"stored with an offset of {body.offset:+.0f}, as a raw CBCT may be, and not in HU"
        slices = _flag(slices, range(len(slices)), reason)
    by_slice = np.zeros((len(axial.data), 1, 1), np.float32)
    by_slice[places, 0, 0] = prediction.mae_hu
    error_volume = None
    if prediction.error_hu is not None:
        error = onto_grid(body.at(spacing_mm).with_data(prediction.error_hu), body.image, fill=0)
        error_volume = onto_grid(error.with_data(error.data * body.mask), sct, fill=0)
    return Assessment(
        [*report_slices(slices, calibration, limits), *findings],
        slices,
        Limits(*limits_hu(calibration, limits), limits.fail_share, limits.tolerance),
        float(np.average(prediction.mae_hu, weights=body.mask[stack.kept].sum((1, 2)))),
        onto_grid(axial.with_data(np.broadcast_to(by_slice, axial.data.shape).copy()), sct),
        error_volume,
        stack.kept,
    )


def _check_applicability(estimator: Estimator, sct: Volume) -> list[Finding]:
    """Report where `sct` lies outside what `estimator` was trained and calibrated on."""
    training = estimator.provenance
    findings = []
    is_simulated = sct.is_simulated or (sct.provenance and sct.provenance.is_simulated)
    if not is_simulated and (training["phantoms"] or SIMULATED_CBCTS in training["trained_on"]):
        message = "the estimator was trained on simulated scans, and real errors are larger"
        findings.append(Finding(Code.ESTIMATOR_SIMULATED, Severity.REVIEW, message))
    digests = set(sct.provenance.model_digests if sct.provenance else ())
    if training["generators"] and not digests <= set(training["generators"]):
        message = "the estimator was trained on another model's errors, so it may not apply"
        findings.append(Finding(Code.ESTIMATOR_OTHER_MODEL, Severity.REVIEW, message))
    return findings


def _flag(slices: list[Slice], places: Container[int], reason: str) -> list[Slice]:
    return [
        dataclasses.replace(each, reasons=(reason, *each.reasons)) if place in places else each
        for place, each in enumerate(slices)
    ]
