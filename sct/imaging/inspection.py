"""Findings about one scan and its mask, which need no network and no second image."""

import numpy as np

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.imaging.artifacts import find_metal
from sct.imaging.intensity import convert_to_hu
from sct.imaging.morphology import compute_volume_cm3, dilate_mask, erode_mask, to_radius
from sct.imaging.scan import MARGIN_MM, Body, crop_to_mask, find_body
from sct.preprocessing.geometry import mask_on_grid, onto_grid, to_axial
from sct.provenance import compute_checksum
from sct.volume import AIR_HU, Volume

DENSE_HU = -400.0
LUNG_HU = AIR_HU + 60
MIN_REPORTED_CM3 = 1.0
# A given mask may omit this much of the computed body, by volume and as a fraction, and pass.
MAX_OMITTED_CM3 = 15.0
MAX_OMITTED_FRACTION = 0.01
MAX_EMPTY_FRACTION = 0.25
# A body that ends naturally tapers below this fraction of its largest cross-section.
MAX_END_AREA_FRACTION = 0.35


def inspect_scan(scan: Volume, body: Body, kind: str, has_given_mask: bool) -> list[Finding]:
    """Return the findings about `body`, which `find_body` made of `scan` with this `kind`."""
    axial = to_axial(scan)
    inside = body.mask_on(axial)
    findings = list(scan.findings)
    if body.fov.is_truncated:
        count = np.count_nonzero(body.fov.truncated_slices)
        message = (
            f"The field of view cuts the body in {count} of {body.filled.sum()} slices "
            "(FOV truncation), so anatomy is missing from the sCT."
        )
        findings.append(Finding(Code.FOV_TRUNCATION, Severity.REVIEW, message))
    findings += inspect_empty_slices(inside)
    if has_given_mask:
        findings += _inspect_given_mask(scan, inside, kind)
    if kind == "mr":
        return findings
    if count := np.count_nonzero(find_metal(body.image.data)):
        message = (
            f"{count} voxels are metal or saturated, up to {body.image.data.max():.0f} HU. "
            "They keep their values, so check their density and the streaks around them."
        )
        findings.append(Finding(Code.METAL, Severity.REVIEW, message))
    dense = (convert_to_hu(axial, body.scale).data > DENSE_HU) & ~inside
    if (cm3 := compute_volume_cm3(dense, axial.spacing_mm)) >= MIN_REPORTED_CM3:
        message = (
            f"{cm3:.0f} cm³ of dense matter outside the body mask, such as a couch or a shell, "
            "is treated as air."
        )
        findings.append(Finding(Code.DENSE_MATTER_EXCLUDED, Severity.INFO, message))
    return findings


def inspect_sct(sct: Volume, mask: Volume | None) -> tuple[Body, list[Finding]]:
    """Return the body that an estimator should see, and the findings that need no estimator.

    An unchanged sCT that sct made has both in its provenance. Values are rounded to whole HU, so
    that the result is the same in memory and in every file format.
    """
    sct = sct.with_data(np.rint(sct.data, dtype=np.float32))
    axial = to_axial(sct)
    provenance = sct.provenance
    if (
        provenance
        and provenance.body_mask.shape == axial.data.shape
        and provenance.checksum == compute_checksum(axial.data)
    ):
        findings = list(provenance.findings)
        if mask is None:
            return crop_to_mask(axial, provenance.body_mask), findings
        inside = mask_on_grid(mask, axial)
        if not np.array_equal(inside, provenance.body_mask):
            findings += _inspect_given_mask(sct, inside, "ct")
        return crop_to_mask(axial, inside), findings

    body = find_body(sct, mask, "ct")
    findings = inspect_scan(sct, body, "ct", has_given_mask=mask is not None)
    if provenance:
        codes = {finding.code for finding in findings}
        findings += [finding for finding in provenance.findings if finding.code not in codes]
        message = "The voxels were resampled or changed after sct made this sCT."
        findings.append(Finding(Code.SCT_MODIFIED, Severity.INFO, message))
    return body, findings


def inspect_empty_slices(body: np.ndarray) -> list[Finding]:
    """Report slices with no body that lie inside it, or beyond an abrupt end of it."""
    areas = body.sum((1, 2))
    first, last = np.flatnonzero(areas)[[0, -1]]
    gap_count = np.count_nonzero(areas[first:last] == 0)
    count = gap_count
    for end, beyond in ((first, first), (last, len(areas) - 1 - last)):
        if areas[end] > MAX_END_AREA_FRACTION * areas.max():
            count += beyond
    if not count:
        return []
    is_large = gap_count or count >= MAX_EMPTY_FRACTION * len(areas)
    message = (
        f"{count} of {len(areas)} slices are empty where the body should continue, "
        "and are air in the sCT."
    )
    return [Finding(Code.EMPTY_SLICES, Severity.REVIEW if is_large else Severity.INFO, message)]


def _inspect_given_mask(scan: Volume, inside: np.ndarray, kind: str) -> list[Finding]:
    """Compare a given mask, on the axial grid, with the computed body: tissue and lung."""
    try:
        computed = find_body(scan, None, kind)
    except InputError:  # an image in which no body can be computed is a reason to give a mask
        return []
    axial = to_axial(scan)
    spacing_mm = axial.spacing_mm
    # The computed mask's margin holds only the skin's partial-volume voxels and haze.
    tissue = erode_mask(computed.mask_on(axial), to_radius(MARGIN_MM, spacing_mm), True)
    tissue &= onto_grid(computed.image, axial).data > (DENSE_HU if kind == "mr" else LUNG_HU)
    # A contour may differ from the computed skin by one pixel, up to the width of that margin.
    tolerance = to_radius(MARGIN_MM / 2, spacing_mm, minimum=0)
    omitted = tissue & ~dilate_mask(inside, tolerance)
    if (cm3 := compute_volume_cm3(omitted, spacing_mm)) < MIN_REPORTED_CM3:
        return []
    fraction = np.count_nonzero(omitted) / np.count_nonzero(tissue)
    is_large = cm3 > MAX_OMITTED_CM3 or fraction > MAX_OMITTED_FRACTION
    message = (
        f"The mask leaves out {cm3:.0f} cm³ of the body ({fraction:.1%}), which is taken as air."
    )
    return [Finding(Code.MASK_OMITS_BODY, Severity.REVIEW if is_large else Severity.INFO, message)]
