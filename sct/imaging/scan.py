"""A scan reduced to the patient's body, the same way for training and for translation."""

from dataclasses import dataclass, replace

import numpy as np

from sct.errors import InputError
from sct.imaging import mr
from sct.imaging.artifacts import remove_truncation_rim, restore_partial_slices
from sct.imaging.body import segment_body, segment_mr_body
from sct.imaging.field_of_view import FieldOfView, extend_body_to_edge, find_field_of_view
from sct.imaging.intensity import GreyScale, convert_to_hu, estimate_grey_scale
from sct.imaging.morphology import dilate_in_plane
from sct.preprocessing.geometry import (
    bounding_box,
    crop,
    mask_on_grid,
    onto_grid,
    respace,
    to_axial,
)
from sct.preprocessing.intensity import floor_at_air
from sct.volume import AIR_HU, Volume

# A given mask may end this far short of the edge of the field of view.
MASK_SHORTFALL_MM = 20.0
# Around a computed mask, to keep the skin's partial-volume voxels.
MARGIN_MM = 2.5
# Resampling costs accuracy, so it starts only this far outside the spacings of training.
SPACING_TOLERANCE = 1.25
# Beyond these a header is wrong, most often by its unit.
FINEST_MM, WIDEST_BODY_MM = 0.05, 1000.0
HU_SCALE = GreyScale(0.0, None)


@dataclass(frozen=True)
class Body:
    """Axial slices cut to the body. Instance norm would otherwise make HU depend on the air."""

    image: Volume  # in HU, or for MR on a like scale, with air outside the mask
    mask: np.ndarray
    scale: GreyScale  # its offset has been subtracted from `image`
    fov: FieldOfView  # on the axial grid of the whole scan

    @property
    def offset(self) -> float:
        return self.scale.offset

    @property
    def filled(self) -> np.ndarray:
        """Which slices hold any of the body."""
        return np.asarray(self.mask.any((1, 2)))

    def mask_on(self, grid: Volume) -> np.ndarray:
        return onto_grid(self.image.with_data(self.mask), grid, fill=0).data > 0.5

    def like(self, other: Volume) -> "Body":
        """The same region of another scan of this patient, which must be in HU."""
        hu = np.where(self.mask, floor_at_air(onto_grid(other, self.image).data), AIR_HU)
        return replace(self, image=self.image.with_data(hu), scale=HU_SCALE)

    def working_spacing(self, trained_mm: tuple[float, float]) -> float:
        """The spacing at which a model should see this, or 0 for the scan's own."""
        own, (finest, coarsest) = self.image.spacing_mm[1:], trained_mm
        if finest / SPACING_TOLERANCE <= own.min() and own.max() <= coarsest * SPACING_TOLERANCE:
            return 0.0
        return float(np.clip(own.min(), finest, coarsest))

    def at(self, spacing_mm: float) -> Volume:
        """The image at another spacing within its slices, or at its own if that is 0."""
        if not spacing_mm:
            return self.image
        return respace(self.image, np.array([self.image.spacing_mm[0], spacing_mm, spacing_mm]))

    def resampled(self, values: np.ndarray, spacing_mm: float) -> np.ndarray:
        """Other values of these voxels, on the grid of `at`."""
        return replace(self, image=self.image.with_data(values)).at(spacing_mm).data


def find_body(scan: Volume, mask: Volume | None = None, kind: str = "cbct") -> Body:
    """Crop a scan to the body, and convert it to HU.

    Args:
        scan: In any axis order.
        mask: The body, on any grid. By default it is computed.
        kind: "mr"; "cbct", whose air is mapped to -1000 HU and whose edge artefacts are removed;
            or "ct" for a CT or sCT, whose values are kept unless they are not in HU.
    """
    axial = _validate_scan(scan, kind)
    inside = None if mask is None else mask_on_grid(mask, axial)
    if kind == "mr":
        mr.require_mr(axial)
        if inside is None:
            inside = segment_mr_body(axial.with_data(mr.signal(axial.data)), MARGIN_MM)
        axial = axial.with_data(mr.normalised(axial.data, inside))
        return _create_body(axial, inside, HU_SCALE, find_field_of_view(axial, inside))

    scale = estimate_grey_scale(axial)
    if kind == "ct" and scale.is_hu:
        scale = replace(scale, offset=0.0)
    axial = convert_to_hu(axial, scale)
    if scale.offset > -AIR_HU / 2:
        mr.require_no_mr(axial.with_data(axial.data[:: -(-len(axial.data) // 16)] - AIR_HU))
    if kind == "cbct":
        restore_partial_slices(axial.data)
    if inside is None:
        inside = segment_body(axial, MARGIN_MM)
        fov = find_field_of_view(axial, inside)
        inside = extend_body_to_edge(inside, axial, fov)
    else:
        near = dilate_in_plane(inside, axial.spacing_mm, MASK_SHORTFALL_MM)
        fov = find_field_of_view(axial, inside, near)
    if kind == "cbct":
        remove_truncation_rim(axial, fov)
    return _create_body(axial, inside, scale, fov)


def crop_to_mask(axial: Volume, inside: np.ndarray) -> Body:
    """Return the body of an image in HU whose mask is known. Its field of view is not examined."""
    everywhere = np.broadcast_to(True, inside.shape)
    fov = FieldOfView(everywhere, [None] * len(inside), np.zeros(len(inside), bool))
    return _create_body(axial, inside, HU_SCALE, fov)


def _validate_scan(scan: Volume, kind: str) -> Volume:
    """Return the axial view of `scan`, if its modality and spacing are plausible."""
    modality, expected = ("MR", "an MR") if kind == "mr" else ("CT", "a CT or CBCT")
    if scan.source and scan.source.modality != modality:
        raise InputError(f"is a series of the modality {scan.source.modality}, not {expected}")
    axial = replace(to_axial(scan), source=scan.source)
    if axial.spacing_mm.min() < FINEST_MM or axial.spacing_mm[1:].max() > WIDEST_BODY_MM / 10:
        sizes = "×".join(f"{mm:g}" for mm in scan.spacing_mm)
        raise InputError(f"has voxels of {sizes} mm; check the spacing and its unit in the header")
    return axial


def _create_body(axial: Volume, inside: np.ndarray, scale: GreyScale, fov: FieldOfView) -> Body:
    box = bounding_box(inside)
    image = crop(axial, box)
    if (width_mm := max((image.spacing_mm * image.data.shape)[1:])) > WIDEST_BODY_MM:
        raise InputError(f"holds a body {width_mm:.0f} mm across; check the spacing in the header")
    image = image.with_data(np.where(inside[box], floor_at_air(image.data), AIR_HU))
    return Body(image, inside[box].copy(), scale, fov)


def validate_not_synthetic(scan: Volume, role: str) -> None:
    """Raise `InputError` if sct wrote `scan` as a synthetic CT. `role` names it in the message."""
    header = scan.source.header if scan.source else {}
    if scan.provenance or str(header.get("DerivationDescription")).startswith("Synthetic CT, res"):
        raise InputError(f"{role} is a synthetic CT that sct wrote; give the scanner's own image")
