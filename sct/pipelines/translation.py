"""The CBCT-to-sCT pipeline: translate, extend the field of view, check, and measure thickness."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sct.findings import (
    Code,
    Finding,
    Severity,
    Verdict,
    decide_verdict,
    list_reasons,
    serialize_findings,
)
from sct.hu_table import HuTable
from sct.imaging.consistency import Consistency, compare_with_planning_ct
from sct.imaging.inspection import inspect_empty_slices
from sct.imaging.intensity import convert_to_hu
from sct.imaging.morphology import dilate_in_plane
from sct.imaging.planning_ct import (
    SKIN_HU,
    ResampledCt,
    extend_field_of_view,
    find_cut_surface,
    find_missing_region,
    resample_planning_ct,
)
from sct.imaging.scan import MASK_SHORTFALL_MM, Body
from sct.preprocessing.geometry import onto_grid, to_axial
from sct.qc.assessment import Limits
from sct.qc.estimator import Estimator
from sct.qc.inference import Assessment, assess
from sct.thickness import Beams
from sct.translation.inference import (
    attach_provenance,
    list_findings,
    source_of,
    translate_together,
)
from sct.translation.model import Model
from sct.volume import Volume

if TYPE_CHECKING:
    from sct.imaging.alignment import Alignment


@dataclass(frozen=True)
class PipelineResources:
    """What all patients share."""

    models: Sequence[Model]
    estimator: Estimator | None
    limits: Limits
    table: HuTable


@dataclass(frozen=True)
class PlanningCt:
    volume: Volume
    body: Body
    alignment: "Alignment"


@dataclass(frozen=True)
class PlanningResult:
    alignment: "Alignment"
    ct: ResampledCt
    extended: np.ndarray  # the voxels of the axial grid that hold any of the planning CT
    consistency: Consistency


@dataclass(frozen=True)
class Angle:
    degrees: int
    thickness_mm: float
    difference_mm: float | None  # from the planning CT
    bound_mm: float | None
    complete: bool  # False where a ray leaves the measured anatomy before it reaches the skin


@dataclass(frozen=True)
class TranslationResult:
    sct: Volume  # on the scan's grid, with its provenance
    body: Body
    findings: list[Finding]
    assessment: Assessment | None
    planning: PlanningResult | None
    thickness: list[Angle]

    @property
    def verdict(self) -> Verdict | None:
        return decide_verdict(self.findings, has_estimate=self.assessment is not None)

    @property
    def reasons(self) -> list[str]:
        return list_reasons(self.findings)

    def to_json(self) -> dict[str, Any]:
        record = self.assessment.to_json() if self.assessment else {}
        if self.verdict:
            record |= {"verdict": self.verdict, "reasons": self.reasons}
        if self.planning:
            consistency = self.planning.consistency
            record["registration"] = self.planning.alignment.to_json()
            record["planning_ct"] = {
                "tissues": list(map(dataclasses.asdict, consistency.tissues)),
                **dataclasses.asdict(consistency.change),
                "changes": consistency.change.describe(),
            }
        if self.thickness:
            record["thickness"] = list(map(dataclasses.asdict, self.thickness))
        return record | serialize_findings(self.findings)


def run_translation_pipeline(
    resources: PipelineResources,
    scan: Volume,
    body: Body,
    *,
    has_given_mask: bool,
    planning_ct: PlanningCt | None = None,
    beams: Beams | None = None,
    extra_findings: Sequence[Finding] = (),
) -> TranslationResult:
    """Translate `scan`, whose `find_body` is `body`.

    The estimator sees only the finished sCT and its provenance, exactly as `sct qc` does.
    """
    axial = to_axial(scan)
    findings = [*list_findings(resources.models, scan, body, has_given_mask), *extra_findings]
    sct = onto_grid(translate_together(resources.models, body), axial)
    planning = None
    cut_surface = np.zeros((), bool)
    if planning_ct or beams:
        is_mr = source_of(resources.models) == "mr"
        source = sct if is_mr else convert_to_hu(axial, body.scale)
        inside = body.mask_on(axial)
        measured = body.fov.mask
        if planning_ct:
            sct, planning = _apply_planning_ct(sct, source, inside, body, planning_ct)
            measured = measured | planning.ct.measured
        if body.fov.is_truncated or (planning and planning.extended.any()):
            # A given mask may stop short of the tissue at the FOV's edge.
            near_body = dilate_in_plane(inside, axial.spacing_mm, MASK_SHORTFALL_MM)
            tissue = (sct.data > SKIN_HU) | (source.data > SKIN_HU) & near_body
            cut_surface = find_cut_surface(tissue, measured)
        if planning and planning_ct:
            findings = _update_findings(findings, planning, planning_ct, inside, cut_surface)
    ct_source = planning_ct.volume.source if planning_ct else None
    result = attach_provenance(sct, scan, body, resources.models, findings, ct_source)
    assessment = None
    if resources.estimator:
        assessment = assess(resources.estimator, result, limits=resources.limits)
        findings = assessment.findings
    thickness = []
    if beams:
        error = assessment.high_error_volume() if assessment else None
        thickness = _measure_thickness(sct, error, planning, cut_surface, beams, resources.table)
    return TranslationResult(result, body, findings, assessment, planning, thickness)


def _apply_planning_ct(
    sct: Volume, cbct: Volume, inside: np.ndarray, body: Body, planning_ct: PlanningCt
) -> tuple[Volume, PlanningResult]:
    ct = resample_planning_ct(
        planning_ct.volume, planning_ct.body, planning_ct.alignment.matrix, sct
    )
    missing = find_missing_region(cbct, inside, body.fov, ct)
    hu, extended = extend_field_of_view(sct, ct, missing)
    # Voxels that the planning CT replaces are not part of the result, so they are not compared.
    measured = body.fov.mask & ct.measured & ~extended
    masked_cbct = onto_grid(body.image, sct).data
    consistency = compare_with_planning_ct(sct.data, masked_cbct, ct.hu, measured, sct.spacing_mm)
    return sct.with_data(hu), PlanningResult(planning_ct.alignment, ct, extended, consistency)


def _update_findings(
    findings: Sequence[Finding],
    planning: PlanningResult,
    planning_ct: PlanningCt,
    inside: np.ndarray,
    cut_surface: np.ndarray,
) -> list[Finding]:
    """Add the planning CT's findings, and replace those about missing anatomy that it supplies."""
    added = [*planning.alignment.findings, *planning.consistency.findings]
    for finding in planning_ct.volume.findings:
        added.append(dataclasses.replace(finding, message=f"Planning CT: {finding.message}"))
    if not planning.extended.any():
        return [*findings, *added]
    message = "Beyond the field of view, the sCT holds the planning CT, unchecked."
    added.append(Finding(Code.FOV_EXTENDED, Severity.INFO, message))
    if count := np.count_nonzero(cut_surface.any((1, 2))):
        message = (
            f"In {count} slices the body still reaches beyond the image or the planning CT "
            "(FOV truncation), so anatomy is missing from the sCT."
        )
        added.append(Finding(Code.FOV_TRUNCATION, Severity.REVIEW, message))
    # Slices beyond the planning CT's own length are not in the dose calculation either.
    in_range = inside.any((1, 2)) | planning.ct.measured.any((1, 2))
    added += inspect_empty_slices((inside | planning.extended)[in_range])
    replaced = (Code.FOV_TRUNCATION, Code.EMPTY_SLICES)
    return [finding for finding in findings if finding.code not in replaced] + added


def _measure_thickness(
    sct: Volume,
    error: Volume | None,
    planning: PlanningResult | None,
    cut_surface: np.ndarray,
    beams: Beams,
    table: HuTable,
) -> list[Angle]:
    def find_crossings(mask: np.ndarray) -> np.ndarray:
        if not mask.any():
            return np.zeros(len(beams.angles), bool)
        return np.asarray(beams.integrate(sct.with_data(mask.view(np.uint8))).any(1))

    thickness_mm = beams.thickness_mm(sct, table)
    differences = bounds = [None] * len(thickness_mm)
    if planning:
        ct = planning.ct
        unknown = ~ct.measured & (sct.data > SKIN_HU)
        if ct.is_truncated:
            unknown |= find_cut_surface(ct.hu > SKIN_HU, ct.measured)
        difference_mm = thickness_mm - beams.thickness_mm(sct.with_data(ct.hu), table)
        differences = np.where(find_crossings(unknown), np.array(None), difference_mm).tolist()
    if error:
        bounds = beams.bounds_mm(sct, to_axial(error), table).mean(1).tolist()
    is_complete = (~find_crossings(cut_surface)).tolist()
    columns = beams.angles.tolist(), thickness_mm.tolist(), differences, bounds, is_complete
    return [Angle(*row) for row in zip(*columns, strict=True)]
