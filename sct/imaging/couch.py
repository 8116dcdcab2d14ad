"""Finding the couch: a thin, straight sheet with a free end. Bolus and a chest wall have none."""

from dataclasses import dataclass

import numpy as np

from sct.imaging.morphology import dilate_mask, fill_spans, open_mask, to_radius

# The skin of a couch top is thinner than twice the first, and longer than twice the second.
COUCH_MM = 4.0
SHEET_MM = 20.0
# How far such a sheet extends beyond the body, and in what fraction of the slices: behind the
# patient, and on any other side, where it could be bolus.
POSTERIOR_EVIDENCE = (20.0, 0.25)
OTHER_EVIDENCE = (100.0, 0.9)
# A six-degree-of-freedom match rolls the couch.
ROLL_SLOPES = np.tan(np.radians(sorted(np.arange(-8, 8.1, 0.25), key=abs)))
# An attached plate is this many times wider than the body that rests on it.
MIN_PLATE_RATIO = 1.2
# How much of the couch can merge with the body: a wide table top, or the skin of a support.
TABLE_MM = 20.0
SKIN_MM = 6.0


@dataclass(frozen=True)
class Couch:
    """Both masks are indexed (slice, row, column)."""

    half_space: np.ndarray  # from the couch top outwards
    attached: np.ndarray  # the part of that in which the trunk is couch and not the patient


def find_couch(tissue: np.ndarray, trunk: np.ndarray, spacing_mm: np.ndarray) -> Couch:
    """Search behind the patient, then on the other sides for one who is prone or lateral.

    Args:
        tissue: (slice, row, column), the voxels that are about as dense as tissue or denser.
        trunk: The largest thick component of `tissue`.
        spacing_mm: Along the same axes.
    """
    for axes in ((0, 1, 2), (0, 2, 1)):
        spacing = spacing_mm[list(axes)]
        shifts = _estimate_roll(tissue.transpose(axes), spacing)
        level_tissue, level_trunk = (
            _shear_columns(m.transpose(axes), shifts) for m in (tissue, trunk)
        )
        lengths_mm = _measure_overhang_mm(level_tissue, level_trunk, spacing)
        widths = level_trunk.sum(2)
        for step in (1, -1):
            evidence = POSTERIOR_EVIDENCE if axes == (0, 1, 2) and step == 1 else OTHER_EVIDENCE
            masks = _find_couch_rows(
                lengths_mm[:, ::step], widths[:, ::step], spacing[1], *evidence
            )
            if masks:
                rows = np.arange(tissue.shape[axes[1]])[:, None] + shifts
                return Couch(*(mask[:, ::step][:, rows].transpose(axes) for mask in masks))
    return Couch(np.zeros_like(tissue), np.zeros_like(tissue))


def _estimate_roll(tissue: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return each column's shift, at least 0, that makes the longest thin sheets level."""
    sample = tissue[:: -(-len(tissue) // 8)]
    thin = sample & ~open_mask(sample, to_radius(COUCH_MM, spacing_mm) * [0, 1, 0])
    _, rows, columns = np.nonzero(thin)

    def compute_shifts(slope: float) -> np.ndarray:
        shifts = np.rint(slope * np.arange(tissue.shape[2]) * spacing_mm[2] / spacing_mm[1])
        return np.asarray(shifts - shifts.min(), int)

    def score_alignment(shifts: np.ndarray) -> int:
        return int(np.square(np.bincount(rows + shifts[columns])).sum())

    return max(map(compute_shifts, ROLL_SLOPES), key=score_alignment)


def _shear_columns(mask: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    slices, rows, columns = mask.shape
    result = np.zeros((slices, rows + shifts.max(), columns), bool)
    for shift in np.unique(shifts):
        first, last = np.flatnonzero(shifts == shift)[[0, -1]]
        result[:, shift : shift + rows, first : last + 1] = mask[..., first : last + 1]
    return result


def _measure_overhang_mm(
    tissue: np.ndarray, trunk: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return by (slice, row) the length of thin sheet along the row that extends beyond `trunk`."""
    thickness = to_radius(COUCH_MM, spacing_mm) * [0, 1, 0]
    thin = tissue & ~open_mask(tissue, thickness)
    sheets = open_mask(thin, to_radius(SHEET_MM, spacing_mm) * [0, 0, 1])
    if sheets.any():
        sheets &= ~fill_spans(dilate_mask(trunk, thickness), 2)
    # A sheet that is not quite level spreads over adjacent rows.
    return dilate_mask(sheets, thickness // 2).sum(2) * sheets.any(2) * spacing_mm[2]


def _find_couch_rows(
    lengths_mm: np.ndarray,
    widths: np.ndarray,
    row_spacing_mm: float,
    min_overhang_mm: float,
    min_slice_fraction: float,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the two masks of `Couch` by (slice, row), for a level couch after the body."""
    widths = np.where(widths.any(1, keepdims=True), widths, widths.sum(0))
    is_sheet = lengths_mm >= min_overhang_mm
    is_sheet &= widths.cumsum(1) >= 0.95 * widths.sum(1, keepdims=True)
    indices = np.flatnonzero(is_sheet.any(1))
    if len(indices) < min_slice_fraction * len(widths):
        return None
    # Ribs thicken the couch top in some slices, so a line through the slices gives its pitch.
    measured = is_sheet[indices].argmax(1)
    half = len(indices) // 2
    slopes = (measured[half : 2 * half] - measured[:half]) / (
        indices[half : 2 * half] - indices[:half]
    )
    slope = np.median(slopes) if half > 2 else 0.0
    line = slope * np.arange(len(widths)) + np.median(measured - slope * indices)
    first_rows = np.rint(line).astype(int).clip(0, widths.shape[1])
    is_near = abs(measured - line[indices]) * row_spacing_mm <= COUCH_MM
    first_rows[indices[is_near]] = measured[is_near]

    rows = np.arange(widths.shape[1]) >= first_rows[:, None]
    contact_widths = np.take_along_axis(widths, np.maximum(first_rows - 2, 0)[:, None], 1)
    is_plate = (widths * rows).max(1, keepdims=True) > MIN_PLATE_RATIO * contact_widths
    is_table = np.median(lengths_mm.max(1)) >= OTHER_EVIDENCE[0]
    depth_mm = (widths * rows > 0).sum(1, keepdims=True) * row_spacing_mm
    return rows, rows & (is_plate | (depth_mm <= (TABLE_MM if is_table else SKIN_MM)))
