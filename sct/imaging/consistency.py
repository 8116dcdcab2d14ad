"""HU consistency with the planning CT, and the change in anatomy since it was acquired."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sct.findings import Code, Finding, Severity
from sct.imaging.field_of_view import FADED_MM
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.imaging.morphology import ONE_PIXEL, dilate_in_plane, erode_mask, fill_holes
from sct.imaging.planning_ct import FADED_HU, SKIN_HU
from sct.volume import AIR_HU

# Each tissue's range in the planning CT, and its limit: a fraction of its density, and a minimum.
TISSUES = {
    "gas": (-1100, -900, 0.0, 200),
    "lung": (-900, -500, 0.3, 40),
    "fat": (-150, -40, 0.04, 40),
    "soft tissue": (-40, 120, 0.03, 30),
    "bone": (200, 3000, 0.1, 150),
}
# A difference of this many limits fails the scan.
FAIL_RATIO = 2.0
# Regions are cubes of this side. Their limit is larger, since anatomy moves within a tissue.
REGION_MM = 30.0
REGION_LIMIT_RATIO = 3.0
MIN_REGION_CM3 = 8.0
REGIONAL_TISSUES = ("lung", "fat", "soft tissue")
# A tissue counts this far from its borders, which misalignment moves, and from this volume on.
BORDER_MM = 2.0
MIN_TISSUE_CM3 = 2.0
NOTABLE_SKIN_MM = 10.0
NOTABLE_GAS_CM3 = 5.0


@dataclass(frozen=True)
class Tissue:
    name: str
    cm3: float
    ct_hu: float  # the medians over the same voxels
    sct_hu: float
    limit_hu: float

    @property
    def excess(self) -> float:
        """The difference, in units of its limit."""
        return abs(self.sct_hu - self.ct_hu) / self.limit_hu


@dataclass(frozen=True)
class AnatomicalChange:
    """How the patient differs from the plan. The CBCT shows this, so it is no error of the sCT."""

    outline_mean_mm: float | None  # positive where the body has grown
    outline_far_mm: float | None  # the 95th percentile of the distance between the two skins
    new_gas_cm3: float
    lost_gas_cm3: float

    def describe(self) -> list[str]:
        sentences = []
        if (distance_mm := self.outline_far_mm or 0) > NOTABLE_SKIN_MM:
            sentences.append(f"The skin lies up to {distance_mm:.0f} mm from where it was planned.")
        if self.new_gas_cm3 > NOTABLE_GAS_CM3:
            sentences.append(f"{self.new_gas_cm3:.0f} cm³ of tissue is now gas.")
        if self.lost_gas_cm3 > NOTABLE_GAS_CM3:
            sentences.append(f"{self.lost_gas_cm3:.0f} cm³ of gas is now tissue.")
        return sentences


@dataclass(frozen=True)
class Consistency:
    tissues: list[Tissue]
    change: AnatomicalChange
    findings: list[Finding]


def compare_with_planning_ct(
    sct: np.ndarray, cbct: np.ndarray, ct: np.ndarray, measured: np.ndarray, spacing_mm: np.ndarray
) -> Consistency:
    """Compare HU where the CBCT and the CT agree on the anatomy.

    Args:
        sct: (slice, row, column) HU, which are air outside the body, as `cbct` and `ct` are.
        cbct: The scan before translation, which decides what is today's anatomy.
        ct: The aligned planning CT.
        measured: The voxels that both scans measured.
        spacing_mm: Along the same axes.
    """
    step = np.maximum(1, np.round(BORDER_MM / spacing_mm)).astype(int)
    strided = tuple(slice(None, None, n) for n in step)
    sct, cbct, ct, measured = (x[strided] for x in (sct, cbct, ct, measured))
    spacing_mm = spacing_mm * step
    voxel_cm3 = spacing_mm.prod() / 1000
    cbct_tissue = cbct > (estimate_soft_tissue_hu(cbct) + AIR_HU) / 2
    ct_tissue = ct > SKIN_HU
    # Where the CBCT is unmeasured or only faded, the body is assumed to be as planned.
    uncertain = ~measured | (cbct > FADED_HU)
    cbct_body = fill_holes(cbct_tissue & measured | ct_tissue & uncertain)
    ct_body = fill_holes(ct_tissue)
    inside = measured & cbct_body & ct_body

    tissues = []
    findings = []
    for name, (low, high, _, _) in TISSUES.items():
        mask = erode_mask(
            inside & (cbct_tissue == ct_tissue) & (ct >= low) & (ct < high), ONE_PIXEL
        )
        if mask.sum() * voxel_cm3 < MIN_TISSUE_CM3:
            continue
        tissue = _measure_tissue(name, sct[mask], ct[mask], voxel_cm3)
        tissues.append(tissue)
        worst_region = None
        if name in REGIONAL_TISSUES:
            worst_region = _find_worst_region(name, sct, ct, mask, spacing_mm)
        findings += _report_mismatch(tissue, worst_region)
    new_gas, lost_gas = (
        float(erode_mask(inside & before & ~after, ONE_PIXEL).sum() * voxel_cm3)
        for before, after in ((ct_tissue, cbct_tissue), (cbct_tissue, ct_tissue))
    )
    outline_mm = _measure_outline_mm(cbct_body, ct_body, measured, spacing_mm)
    return Consistency(tissues, AnatomicalChange(*outline_mm, new_gas, lost_gas), findings)


def _measure_tissue(
    name: str, sct: np.ndarray, ct: np.ndarray, voxel_cm3: float, limit_ratio: float = 1.0
) -> Tissue:
    _, _, fraction, minimum_hu = TISSUES[name]
    ct_hu = float(np.median(ct))
    limit_hu = limit_ratio * max(minimum_hu, fraction * (ct_hu - AIR_HU))
    return Tissue(name, float(len(ct) * voxel_cm3), ct_hu, float(np.median(sct)), limit_hu)


def _find_worst_region(
    name: str, sct: np.ndarray, ct: np.ndarray, mask: np.ndarray, spacing_mm: np.ndarray
) -> Tissue | None:
    """Search two grids of cubes, half a cube apart, so that a boundary cannot split an error."""
    voxel_cm3 = spacing_mm.prod() / 1000
    points_mm = np.argwhere(mask) * spacing_mm
    sct_values, ct_values = sct[mask], ct[mask]
    # A scan that is shorter than a cube has smaller regions.
    min_cm3 = MIN_REGION_CM3 * min(1, (np.ptp(points_mm[:, 0]) + spacing_mm[0]) / REGION_MM)
    regions = []
    for shift in (0, 0.5):
        cubes = (points_mm / REGION_MM + shift).astype(int)
        labels = np.ravel_multi_index(tuple(cubes.T), cubes.max(0) + 1)
        order = np.argsort(labels)
        regions += [
            _measure_tissue(name, sct_values[each], ct_values[each], voxel_cm3, REGION_LIMIT_RATIO)
            for each in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
            if len(each) * voxel_cm3 >= min_cm3
        ]
    return max(regions, key=lambda region: region.excess, default=None)


def _report_mismatch(tissue: Tissue, region: Tissue | None) -> list[Finding]:
    """Report the tissue's median, and its worst region if that is more severe."""
    findings = []
    reported_level = 0
    for each, code, subject in (
        (tissue, Code.HU_MISMATCH, tissue.name.capitalize()),
        (region, Code.REGIONAL_HU_MISMATCH, f"A {REGION_MM:.0f} mm region of {tissue.name}"),
    ):
        if each and (level := (each.excess > 1) + (each.excess > FAIL_RATIO)) > reported_level:
            message = (
                f"{subject} reads {each.sct_hu:.0f} HU, and {each.ct_hu:.0f} HU in the planning "
                "CT, where the anatomy is unchanged."
            )
            findings.append(Finding(code, Severity.FAIL if level > 1 else Severity.REVIEW, message))
            reported_level = level
    return findings


def _measure_outline_mm(
    cbct_body: np.ndarray, ct_body: np.ndarray, measured: np.ndarray, spacing_mm: np.ndarray
) -> tuple[float | None, float | None]:
    """Return the mean signed distance between the two skins, and its absolute 95th percentile."""
    # Near the edge of the FOV or of the image, an outline may be an artefact.
    near_cut = dilate_in_plane(ct_body & ~erode_mask(measured, ONE_PIXEL), spacing_mm, FADED_MM)
    cbct_skin = cbct_body & ~erode_mask(cbct_body, ONE_PIXEL, True) & measured & ~near_cut
    ct_skin = ct_body & ~erode_mask(ct_body, ONE_PIXEL, True)
    distances = [
        np.where(body, -1, 1)[skin] * ndimage.distance_transform_edt(~edge, spacing_mm[1:])[skin]
        for skin, body, edge in zip(cbct_skin, ct_body, ct_skin, strict=True)
        if skin.any() and edge.any()
    ]
    if not distances:
        return None, None
    distances_mm = np.concatenate(distances)
    return float(distances_mm.mean()), float(np.percentile(abs(distances_mm), 95))
