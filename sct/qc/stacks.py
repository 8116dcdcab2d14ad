"""An sCT's slices as an estimator sees them, with their true error where a CT gives it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sct.data.cache import cached
from sct.data.cases import Case
from sct.errors import InputError, about
from sct.imaging.scan import Body
from sct.preprocessing.geometry import covered
from sct.preprocessing.intensity import WINDOW_HU
from sct.preprocessing.padding import Size
from sct.volume import AIR_HU

# A slice with less body than this has no meaningful mean.
LEAST_AREA_MM2 = 200.0
# Neighbours are taken about this far away, so that thin slices look like thick ones.
NEIGHBOUR_MM = 2.5


@dataclass(frozen=True)
class Stack:
    """(slices, rows, columns) arrays, cut to the body."""

    hu: np.ndarray  # air outside the mask
    mask: np.ndarray
    spacing_mm: np.ndarray
    kept: np.ndarray  # the slices that have enough body

    @classmethod
    def of(cls, body: Body, spacing_mm: float) -> "Stack":
        """At another spacing within the slices, or at the body's own if that is 0."""
        image, mask = body.at(spacing_mm), body.resampled(body.mask, spacing_mm) >= 0.5
        area_mm2 = body.mask.sum((1, 2)) * body.image.spacing_mm[1:].prod()
        kept = np.flatnonzero((area_mm2 >= LEAST_AREA_MM2) & mask.any((1, 2)))
        if not len(kept):
            raise InputError(f"no slice holds {LEAST_AREA_MM2:.0f} mm² of body")
        hu = np.where(mask, np.minimum(image.data, WINDOW_HU[1]), AIR_HU)
        return cls(hu, mask, image.spacing_mm, kept)

    def around(self, index: int) -> np.ndarray:
        """The slice below, this one, and the one above. At an end, one neighbour is both."""
        step, at = max(1, round(NEIGHBOUR_MM / self.spacing_mm[0])), self.kept.searchsorted(index)
        sides = [n for n in (at - step, at + step) if 0 <= n < len(self.kept)] or [at]
        return self.hu[self.kept[[sides[0], at, sides[-1]]]].astype(np.float32)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Of each kept slice, inside the mask."""
        return np.array([values[n].mean(dtype=np.float64, where=self.mask[n]) for n in self.kept])


@dataclass(frozen=True)
class Labelled:
    stack: Stack
    error_hu: np.ndarray  # by voxel
    mae_hu: np.ndarray  # by kept slice, on the scan's own grid

    @classmethod
    def read(cls, case: Case, spacing_mm: float, cache: Path, computed: bool = False) -> "Labelled":
        """With `computed`, the mask is the one that a user who gives none would get."""

        def make() -> dict[str, np.ndarray]:
            sct, ct = case.read("source"), case.read("ct")
            body = (replace(case, mask=None) if computed else case).body("source", sct, "ct")
            with about(case.source):
                stack = Stack.of(body, spacing_mm)
                # Where the CT ends, the error is unknown rather than large.
                inside = (covered(ct, body.image) & body.mask).sum((1, 2))
                known = inside > 0.99 * body.mask.sum((1, 2))
                if not len(kept := stack.kept[known[stack.kept]]):
                    raise InputError("its CT covers no slice of it; are the two registered?")
            error = np.abs(body.image.data + body.offset * body.mask - body.like(ct).image.data)
            share = np.maximum(body.resampled(body.mask, spacing_mm), 0.5)
            return {
                "hu": stack.hu.round().astype(np.int16),
                "mask": stack.mask,
                "spacing_mm": stack.spacing_mm,
                "kept": kept,
                "error_hu": np.minimum(body.resampled(error, spacing_mm) / share, 6e4).astype("f2"),
                "mae_hu": error[kept].mean((1, 2), np.float64, where=body.mask[kept]),
            }

        arrays = cached(cache, (case, computed), make)
        stack = Stack(*(arrays[name] for name in ("hu", "mask", "spacing_mm", "kept")))
        return cls(stack, arrays["error_hu"], arrays["mae_hu"])


def on_canvas(
    planes: np.ndarray, fills: tuple[float, ...], canvas: Size, at: np.ndarray
) -> np.ndarray:
    """(C, h, w) to (H, W, C), with its corner `at`. What falls off the canvas is lost."""
    image = np.empty((*canvas, len(planes)), np.float32)
    image[:] = fills
    (top, left), (bottom, right) = np.maximum(at, 0), np.minimum(at + planes.shape[1:], canvas)
    part = planes[:, top - at[0] : bottom - at[0], left - at[1] : right - at[1]]
    image[top:bottom, left:right] = part.transpose(1, 2, 0)
    return image


def centre(size: tuple[int, ...], canvas: Size) -> np.ndarray:
    """The corner that puts an image in the middle of the canvas."""
    return np.asarray(np.subtract(canvas, size[-2:]) // 2)


def augmented(
    planes: np.ndarray, fills: tuple[float, ...], canvas: Size, rng: np.random.Generator
) -> np.ndarray:
    """On the canvas, mirrored left to right half of the time, and moved by up to a sixteenth."""
    reach = np.array(canvas) // 16
    # The label belongs to the whole slice, so hardly any of it may leave the canvas.
    reach = np.minimum(reach, np.maximum(centre(planes.shape, canvas), 1))
    at = centre(planes.shape, canvas) + rng.integers(-reach, reach + 1)
    return on_canvas(planes[..., :: rng.choice([1, -1])], fills, canvas, at)
