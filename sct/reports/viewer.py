"""Slices as small pictures that a page's script can window."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from sct.reports.qc_figures import VOXEL_ERROR_HU

# From HU to 8 bits, with the finest steps in soft tissue.
KNOTS_HU, KNOTS = (-1000, -200, 300, 2000), (0, 56, 196, 255)
# With these, even a scan of pure noise leaves the page under 15 MB.
MOST_PIXELS, MOST_BYTES = 24e6, 3.2e6
QUALITIES = (90, 80, 65, 50, 30, 10)
WINDOWS = {
    "Wide": (-600, 900),
    "Soft tissue": (-160, 240),
    "Bone": (-400, 1500),
    "Lung": (-1000, 200),
}


def viewer_data(
    scan: np.ndarray, sct: np.ndarray, error: np.ndarray | None, filled: np.ndarray | None
) -> dict[str, Any]:
    """Axial arrays of one shape, as lists of data URIs, with the tables that decode them."""
    step = int(np.ceil(np.sqrt(scan.size / MOST_PIXELS)))
    layers = {"scan": (scan, KNOTS_HU, KNOTS), "sct": (sct, KNOTS_HU, KNOTS)}
    overlays = {
        "error": (error, (0, VOXEL_ERROR_HU), (0, 255)),
        "filled": (filled, (0, 1), (0, 255)),
    }
    return {
        "layers": {
            name: _pictures(volume[:, ::step, ::step], values, codes)
            for name, (volume, values, codes) in (layers | overlays).items()
            if volume is not None
        },
        "hu": np.interp(np.arange(256), KNOTS, KNOTS_HU).round().tolist(),
        "colours": colormaps["plasma"](np.arange(256), bytes=True)[:, :3].tolist(),
        "windows": WINDOWS,
        "error_hu": VOXEL_ERROR_HU,
    }


def _pictures(volume: np.ndarray, values: tuple[float, ...], codes: tuple[int, ...]) -> list[str]:
    images = [
        Image.fromarray(np.interp(each, values, codes).round().astype("u1")) for each in volume
    ]
    for quality in QUALITIES:
        files = [_jpeg(image, quality) for image in images]
        if sum(map(len, files)) < MOST_BYTES:
            break
    return [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files]


def _jpeg(image: Image.Image, quality: int) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality, optimize=True)
    return buffer.getvalue()
