"""The grey scale of a CT or CBCT, estimated from the image: padding, air and soft tissue.

Every estimate shifts with the stored values, and none depends on the padding value. So a scan
gives the same HU whatever offset and padding it was stored with.
"""

from dataclasses import dataclass

import numpy as np

from sct.errors import InputError
from sct.imaging.air_level import (
    MAX_AIR_ERROR_HU,
    MAX_SOFT_TISSUE_HU,
    MIN_CONTRAST,
    estimate_offset,
)
from sct.imaging.padding_value import find_padding, find_padding_value, find_ringing
from sct.volume import AIR_HU, Volume

SAMPLE_SLICES = 16
SAMPLE_PIXELS = 256
# Below -700 HU lie air and most lung. Denser lung lies below this fraction of soft tissue.
SOLID_HU = -700.0
LUNG_FRACTION = 0.55
MAX_LUNG_BIAS_HU = 30.0


@dataclass(frozen=True)
class GreyScale:
    offset: float  # the stored value of air, plus 1000
    padding: float | None  # the stored value outside the field of view, if there is one

    @property
    def is_hu(self) -> bool:
        return abs(self.offset) <= MAX_AIR_ERROR_HU


def estimate_grey_scale(axial: Volume) -> GreyScale:
    """Estimate the stored values of air and padding in a (slice, row, column) volume.

    Raises:
        InputError: If the values cannot be HU plus an offset.
    """
    low, high = axial.data.min(), axial.data.max()
    if low >= 0 and high <= 255:
        raise InputError("all values lie in 0 to 255: a picture, a mask or an MR, not HU")
    if high < SOLID_HU:
        raise InputError(f"holds no body: every voxel is below {SOLID_HU:.0f} HU")
    sample, spacing_mm = _sample_slices(axial)
    padding = find_padding_value(sample)
    is_exact_padding = find_padding(sample, padding)
    ringing = find_ringing(sample, is_exact_padding, padding)
    if (is_padding := is_exact_padding | ringing).all():
        raise InputError(f"holds no body: every voxel is about {padding:g}")
    offset = estimate_offset(sample, is_padding, padding, spacing_mm)
    if padding is not None and padding - offset > AIR_HU + MIN_CONTRAST and ringing.any():
        raise InputError(
            f"is padded with {padding:g}, the value of tissue, and was then interpolated, so the "
            "edge of its field of view is unknown; resample it with air as the padding"
        )
    return GreyScale(offset, padding)


def convert_to_hu(axial: Volume, scale: GreyScale) -> Volume:
    """Return float32 HU in which the padding, and every value below air, is -1000."""
    hu = np.subtract(axial.data, np.float32(scale.offset), dtype=np.float32, order="C")
    np.maximum(hu, AIR_HU, out=hu)
    if scale.padding is not None and (padding_hu := scale.padding - scale.offset) > AIR_HU:
        for stored, plane in zip(axial.data[:, None], hu[:, None], strict=True):
            is_padding = find_padding(stored, scale.padding)
            if padding_hu > AIR_HU + MAX_AIR_ERROR_HU:
                is_padding |= find_ringing(stored, is_padding, scale.padding)
            plane[is_padding] = AIR_HU
    return Volume(hu, axial.affine, axial.source)


def estimate_soft_tissue_hu(hu: np.ndarray) -> float:
    """Return the median above -700 HU, limited to 30 HU below the median that excludes all lung."""
    solid = hu[hu > SOLID_HU]
    if not solid.size:
        return 0.0
    sample = np.sort(solid[:: 1 + solid.size // 2**16])
    level = min(float(sample[int(0.95 * (len(sample) - 1))]), MAX_SOFT_TISSUE_HU)
    for _ in range(3):
        first = sample.searchsorted(AIR_HU + LUNG_FRACTION * (level - AIR_HU))
        level = min(float(sample[(first + len(sample) - 1) // 2]), MAX_SOFT_TISSUE_HU)
    return max(float(np.median(solid)), level - MAX_LUNG_BIAS_HU)


def _sample_slices(axial: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return a strided subset of the slices that are not constant, and its spacing in mm."""
    indices = np.flatnonzero(np.ptp(axial.data[:, ::2, ::2], axis=(1, 2)) > 100)
    indices = indices if len(indices) else np.arange(len(axial.data))
    stride = -(-max(axial.data.shape[1:]) // SAMPLE_PIXELS)
    sample = axial.data[indices[:: -(-len(indices) // SAMPLE_SLICES)], ::stride, ::stride]
    return np.ascontiguousarray(sample, np.float32), axial.spacing_mm * stride
