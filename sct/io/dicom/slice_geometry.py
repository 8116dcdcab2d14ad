"""The regular grid of a stack of frames, and resampling a stack that does not lie on one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.io.dicom.frames import SAME_POSITION_MM, TOLERANCE_MM, Frame, get_slice_positions
from sct.io.limits import volume_shape

# One missing slice doubles a gap, and is interpolated. A larger gap is rejected.
MAX_GAP_RATIO = 2.1
MAX_SLICE_SPACING_MM = 10.0
MAX_TILT_DEGREES = 45.0


@dataclass(frozen=True)
class StackGeometry:
    affine: np.ndarray  # from (column, row, slice) to LPS mm
    shape: tuple[int, int, int]  # slices, rows, columns
    slice_indices: np.ndarray  # each frame's fractional index on the grid
    shifts: np.ndarray  # (frames, 2): the row and column of each frame's first pixel on the grid
    findings: tuple[Finding, ...]  # empty if the frames are the grid's slices


def compute_stack_geometry(frames: Sequence[Frame]) -> StackGeometry:
    """Return an orthogonal grid, parallel to the sorted `frames`, that holds all their pixels."""
    first = frames[0]
    heights = get_slice_positions(frames) - first.position @ first.normal
    offsets = np.array([frame.position for frame in frames]) - first.position
    lateral = offsets - np.outer(heights, first.normal)
    causes = []

    step_mm = float(first.get_value("PixelMeasuresSequence", "SliceThickness") or 1)
    slice_indices = np.arange(len(frames), dtype=float)
    if len(frames) > 1:
        _validate_gaps(get_slice_positions(frames))
        step_mm = heights[-1] / (len(frames) - 1)
    if np.abs(heights - step_mm * slice_indices).max() > TOLERANCE_MM:
        gaps = np.sort(np.diff(heights))
        causes.append(f"are {gaps[0]:.3g} to {gaps[-1]:.3g} mm apart")
        # The lower quartile keeps thin slices' detail, and ignores one short gap at a junction.
        step_mm = heights[-1] / round(heights[-1] / gaps[(len(gaps) - 1) // 4])
        slice_indices = heights / step_mm

    shifts = np.zeros((len(frames), 2))
    if (drift_mm := np.linalg.norm(lateral, axis=1).max()) > 2 * TOLERANCE_MM:
        if (degrees := np.degrees(np.arctan2(drift_mm, heights[-1]))) > MAX_TILT_DEGREES:
            raise InputError(f"its slices shift by {drift_mm:.1f} mm in plane, so form no volume")
        causes.append(f"have a gantry tilt of {degrees:.1f} degrees")
        shifts = (lateral @ np.linalg.pinv(first.steps))[:, ::-1]
    corner = np.floor(shifts.min(0) + 1e-3)
    shifts = shifts - corner

    rows, columns = np.ceil(shifts.max(0) - 1e-3).astype(int) + first.size[::-1]
    shape = round(slice_indices[-1]) + 1, int(rows), int(columns)
    volume_shape(shape)
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [*first.steps, step_mm * first.normal, first.position + corner[::-1] @ first.steps]
    )
    message = (
        f"The slices {' and '.join(causes)}, and were resampled to a regular grid "
        f"with a slice spacing of {step_mm:.3g} mm."
    )
    findings = (Finding(Code.SLICES_RESAMPLED, Severity.INFO, message),) if causes else ()
    return StackGeometry(affine, shape, slice_indices, shifts, findings)


def resample_stack(pixels: np.ndarray, geometry: StackGeometry) -> np.ndarray:
    """Interpolate (frames, rows, columns) `pixels` linearly onto the grid of `geometry`."""
    if not geometry.findings:
        return pixels
    from scipy import ndimage

    if geometry.shifts.any():
        # The corners hold air or padding, on whatever scale the scan has.
        background = float(np.median(pixels[:, [0, 0, -1, -1], [0, -1, 0, -1]]))
        shifted = np.empty((len(pixels), *geometry.shape[1:]), np.float32)
        for plane, shift, output in zip(pixels, geometry.shifts, shifted, strict=True):
            ndimage.affine_transform(
                plane, np.eye(2), -shift, output.shape, output, 1, "grid-constant", background
            )
        pixels = shifted
    result = np.empty(geometry.shape, np.float32)
    coordinates = np.interp(range(len(result)), geometry.slice_indices, range(len(pixels)))
    for coordinate, output in zip(coordinates, result, strict=True):
        below = pixels[int(coordinate)]
        above = pixels[min(int(coordinate) + 1, len(pixels) - 1)]
        output[:] = below + coordinate % 1 * (above - below)
    return result


def _validate_gaps(positions_mm: np.ndarray) -> None:
    gaps = np.diff(positions_mm)
    if (repeated := positions_mm[1:][gaps < SAME_POSITION_MM]).size:
        raise InputError(f"has different slices at one position: {_format_values(repeated)} mm")
    if len(gaps) < 2:
        return
    padded = np.pad(gaps, 1, "reflect")
    is_isolated = gaps > MAX_GAP_RATIO * np.maximum(padded[:-2], padded[2:])
    is_wide = gaps > max(MAX_GAP_RATIO * np.median(gaps), MAX_SLICE_SPACING_MM)
    if (missing := is_isolated | is_wide).any():
        raise InputError(
            f"has missing slices: the median spacing is {np.median(gaps):g} mm, but there is none "
            f"from {_format_values(positions_mm[:-1][missing])} mm "
            f"to {_format_values(positions_mm[1:][missing])} mm"
        )


def _format_values(values: np.ndarray) -> str:
    text = ", ".join(f"{value:g}" for value in values[:8])
    return f"{text}, ..." if len(values) > 8 else text
