"""Finding straight edges of a field of view, as when a cropped image is padded and rotated."""

import numpy as np

from sct.imaging.circles import find_outline
from sct.volume import AIR_HU

# A cut is this long, and hardly longer three pixels further in, where a tangent would be twice.
MIN_LENGTH_MM = 40.0
MAX_GROWTH = 1.2
ANGLES = np.radians(np.arange(0, 360, 0.5))
NORMALS = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])  # along the rows and the columns
MIN_SEPARATION = np.cos(np.radians(30))
# A cut ends on tissue. Skin fades, so its outermost measured pixel reads little more than air.
SHARP_HU = AIR_HU + 400


def find_straight_cuts(
    hu: np.ndarray, measured: np.ndarray, tissue: np.ndarray, spacing_mm: np.ndarray
) -> list[np.ndarray]:
    """Return the outward normal of each straight side of `tissue` with nothing measured beyond it.

    The three images are (row, column) projections of a volume.
    """
    pixels, outline = find_outline(tissue), find_outline(measured)
    if not (len(pixels) and len(outline)):
        return []
    pixel_mm = spacing_mm.max()
    heights = NORMALS @ (pixels * spacing_mm).T
    tangents = NORMALS[:, ::-1] * [1, -1] @ (pixels * spacing_mm).T
    depths = heights.max(1, keepdims=True) - heights

    def measure_width_mm(depth_mm: float) -> np.ndarray:
        inside = depths <= depth_mm
        return tangents.max(1, where=inside, initial=-np.inf) - tangents.min(
            1, where=inside, initial=np.inf
        )

    # Counting pixels excludes a line that only bridges a hollow.
    lengths_mm = np.minimum(
        measure_width_mm(pixel_mm), 1.5 * pixel_mm * (depths <= pixel_mm).sum(1)
    )
    is_cut = (lengths_mm > MIN_LENGTH_MM) & (
        measure_width_mm(4 * pixel_mm) < MAX_GROWTH * lengths_mm
    )

    normals: list[np.ndarray] = []
    is_sharp = hu[*outline.T] > SHARP_HU
    for index in sorted(np.flatnonzero(is_cut), key=lambda index: -lengths_mm[index]):
        normal = NORMALS[index]
        if any(normal @ other > MIN_SEPARATION for other in normals):
            continue
        if (outline * spacing_mm @ normal).max() > heights[index].max() + 3 * pixel_mm:
            continue
        on_cut = outline * spacing_mm @ normal > heights[index].max() - 2 * pixel_mm
        # The couch flattens the back, so there a cut must be sharper than the skin elsewhere.
        is_sharper = is_sharp[on_cut].sum() > 0.3 * on_cut.sum() and is_sharp[~on_cut].mean() < 0.15
        if is_sharper or normal[0] <= MIN_SEPARATION:
            normals.append(normal)
    return normals
