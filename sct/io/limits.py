"""What every reader checks in a header before it allocates anything."""

import math
from collections.abc import Sequence

from sct.errors import InputError

MAX_VOXELS = 2**31


def volume_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The three axes of a header's shape. A 2D image is one slice."""
    shape = [int(n) for n in shape]
    size = "×".join(map(str, shape))
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"the header claims {size} voxels, which is more than 2^31")
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[3:]) > 1:
        raise InputError(f"expected one 3D volume, and found a {len(shape)}D image of {size}")
    return (*shape, 1)[:3]
