"""MR has no scale. It is given one on which air is -1000 and its usual tissue is 0."""

import numpy as np
from scipy import ndimage

from sct.errors import InputError
from sct.volume import AIR_HU, Volume

# Shares of the bright tissue's signal. Anything below the first is noise or bone.
SIGNAL, BRIGHT_PERCENTILE = 0.12, 90
TEXTURE_MM = 6.0


def require_mr(axial: Volume) -> None:
    data = axial.data
    if np.count_nonzero(data < -500) > 0.002 * data.size:
        raise InputError("holds air below -500, as a CT or CBCT does, and this model takes an MR")
    if not (data > 0).any():
        raise InputError("holds no signal")
    usual, spread, texture = _tissue(axial)
    even = spread < 0.25 or (spread < 0.35 and texture < 0.11)
    if even and 500 < usual < 1300 and not axial.source:
        raise InputError(
            "has even tissue near 1000, as a CBCT with an offset does, and this model takes an MR; "
            "if it is one, multiply its values by 10"
        )


def require_no_mr(axial: Volume) -> None:
    """For a scan whose values suit a CBCT with an offset."""
    _, spread, texture = _tissue(axial)
    if spread > 0.33 and texture > 0.14 and not axial.source:
        raise InputError(
            "has the contrast of an MR, and this needs a CT or CBCT; "
            "if it is a CBCT with an offset, subtract 1000 from its values"
        )


def _tissue(axial: Volume) -> tuple[float, float, float]:
    """Its median; and as shares of that, its quartiles' distance and its usual change over 6 mm.

    On public scans those are at most 0.34 and 0.11 for a CBCT, however shaded, and at least 0.34
    and 0.16 for an MR.
    """
    data, step = axial.data[:: -(-len(axial.data) // 16)], TEXTURE_MM / axial.spacing_mm[2]
    data = data if (data > 0).any() else axial.data
    inside, step = signal(data), max(1, round(step))
    low, usual, high = np.percentile(data[inside], [25, 50, 75])
    smooth = ndimage.uniform_filter(data, [1, *[max(1, step // 2)] * 2], np.float32).clip(1e-6)
    both = inside[..., step:] & inside[..., :-step]
    changes = np.abs(np.log(smooth[..., step:][both] / smooth[..., :-step][both]))
    return usual, (high - low) / usual, float(np.median(changes)) if changes.size else 0.0


def signal(data: np.ndarray) -> np.ndarray:
    """The voxels that stand out from the noise, however much air there is."""
    positive = data[data > 0]
    # Weighting by the signal leaves the air next to no say.
    values = positive[positive > SIGNAL * np.average(positive, weights=positive)]
    return np.asarray(data > SIGNAL * np.percentile(values, BRIGHT_PERCENTILE))


def normalised(data: np.ndarray, body: np.ndarray) -> np.ndarray:
    if not (data[body] > 0).any():
        raise InputError("holds no signal inside the mask")
    inside = data[body]
    usual = np.float32(np.median(inside[signal(inside)]))
    return np.maximum(data, 0, dtype=np.float32) * (-AIR_HU / usual) + np.float32(AIR_HU)
