"""Water-equivalent thickness from the skin to a target, by gantry angle."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sct.errors import InputError
from sct.hu_table import HuTable
from sct.preprocessing.geometry import to_axial
from sct.volume import Volume

ANGLES = np.arange(0, 360, 5)
MOST_POINTS = 64
# In RAS: what faces the ceiling, by the end of a DICOM PatientPosition, and what enters the gantry.
UP = {"S": (0, 1, 0), "P": (0, -1, 0), "DR": (-1, 0, 0), "DL": (1, 0, 0)}
FIRST = {"HF": (0, 0, 1), "FF": (0, 0, -1)}


@dataclass(frozen=True)
class Beams:
    """Parallel rays that end at the points of a target, from each gantry angle."""

    points_mm: np.ndarray  # (n, 3), RAS
    angles: np.ndarray  # in degrees, as in IEC 61217
    position: str = "HFS"

    @property
    def towards_source(self) -> np.ndarray:
        """(angles, 3). At 0 the source is overhead, and turns clockwise seen from the foot."""
        if self.position[:2] not in FIRST or self.position[2:] not in UP:
            raise InputError(f"gantry angles are undefined for the position {self.position}")
        up, radians = np.array(UP[self.position[2:]]), np.radians(self.angles)[:, None]
        return np.cos(radians) * up + np.sin(radians) * np.cross(FIRST[self.position[:2]], up)

    def integrate(self, values: Volume) -> np.ndarray:
        """(angles, points): the integral over mm, from beyond the volume to each point."""
        step_mm = to_axial(values).spacing_mm[1:].min() / 2
        length_mm = np.linalg.norm((np.array(values.data.shape) + 1) * values.spacing_mm)
        along_mm, to_index = (
            np.arange(step_mm / 2, length_mm, step_mm),
            np.linalg.inv(values.affine),
        )
        starts = to_index[:3, :3] @ self.points_mm.T + to_index[:3, 3:]
        limits = np.array(values.data.shape)[:, None, None] - 0.5

        def one(direction: np.ndarray) -> np.ndarray:
            at = starts[..., None] + (to_index[:3, :3] @ direction)[:, None, None] * along_mm
            inside, samples = ((at >= -0.5) & (at <= limits)).all(0), np.zeros(at.shape[1:])
            samples[inside] = ndimage.map_coordinates(
                values.data, at[:, inside], np.float32, order=1, mode="nearest"
            )
            return np.asarray(samples.sum(1) * step_mm)

        return np.stack([one(direction) for direction in self.towards_source])

    def thickness_mm(self, ct: Volume, table: HuTable) -> np.ndarray:
        """By angle, as the mean over the target. `ct` must be air outside the body."""
        return np.asarray(self.integrate(ct.with_data(table.ratio(ct.data))).mean(1))

    def bounds_mm(self, sct: Volume, error: Volume, table: HuTable) -> np.ndarray:
        """By ray, the change if each voxel's expected error pulled the worse way."""
        change = np.zeros(sct.data.shape, np.float32)
        hu, error_hu = sct.data[error.data > 0], error.data[error.data > 0]
        own = table.ratio(hu)
        higher, lower = (abs(table.ratio(hu + sign * error_hu) - own) for sign in (1, -1))
        change[error.data > 0] = np.maximum(higher, lower)
        return self.integrate(sct.with_data(change))


def points_in(target: Volume) -> np.ndarray:
    """Up to `MOST_POINTS` voxels of a mask, the same ones in any axis order, in RAS mm."""
    axial = to_axial(target)
    if not len(voxels := np.argwhere(axial.data > 0)):
        raise InputError("the target is empty, or lies outside the image")
    # One from each equal run of voxels: a fixed stride could keep to one side of every row.
    runs, rng = np.array_split(voxels, min(MOST_POINTS, len(voxels))), np.random.default_rng(0)
    return (
        np.array([rng.choice(run) for run in runs]) @ axial.affine[:3, :3].T + axial.affine[:3, 3]
    )
