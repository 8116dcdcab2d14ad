"""Multi-stage padding (sections 3.3 and 4 of the FQGA paper)."""

import numpy as np

from sct.errors import InputError
from sct.preprocessing.intensity import to_unit
from sct.volume import AIR_HU

Size = tuple[int, int]

# The discriminators halve an image four times.
MIN_SIDE = 32
# The generators halve it twice.
MULTIPLE = 4
MAX_SIDE = 2048


def extent_for(body: Size, trained: Size) -> Size:
    """The training set's extent, or for a larger body one of a few sizes, to spare compiling."""
    if max(body) > MAX_SIDE:
        raise InputError(
            f"the body would be {body[0]}×{body[1]} pixels at the model's spacing, and the limit "
            f"is {MAX_SIDE}; check the spacing in the header"
        )

    def side(needed: int, usual: int) -> int:
        step = 16 if needed <= 128 else 32
        return usual if needed <= usual else -(-needed // step) * step

    return side(body[0], trained[0]), side(body[1], trained[1])


def canvas_for(extent: Size, multiple: int = MULTIPLE) -> Size:
    height, width = (max(MIN_SIDE, n + -n % multiple) for n in extent)
    return height, width


def pad(hu: np.ndarray, extent: Size) -> np.ndarray:
    """(..., H, W) in HU to a network's input: reflected up to `extent`, then air to the canvas."""
    leading = [(0, 0)] * (hu.ndim - 2)
    spare = np.subtract(extent, hu.shape[-2:])
    hu = np.pad(hu, leading + [(n // 2, n - n // 2) for n in spare], "reflect")
    air = [(0, n) for n in np.subtract(canvas_for(extent), extent)]
    return to_unit(np.pad(hu, leading + air, constant_values=AIR_HU))


def unpadded(body: Size, extent: Size) -> tuple[slice, slice]:
    """Where `pad` puts the original rows and columns."""
    top, left = np.subtract(extent, body) // 2
    return slice(top, top + body[0]), slice(left, left + body[1])
