"""An image with its position in the patient."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sct.errors import InputError
from sct.findings import Finding
from sct.provenance import Provenance

AIR_HU = -1000.0
# ITK and DICOM count towards the left and the back. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Source:
    """The DICOM series that a volume came from, whose identity a result carries on."""

    modality: str
    header: Any = field(repr=False)  # a pydicom dataset, which names the patient
    images: list[tuple[str, str]] = field(repr=False)  # class and instance UID of each slice
    path: Path  # the file or directory that it was read from
    parent_uids: frozenset[str] = field(repr=False)  # of the images that it was derived from

    @property
    def image_uids(self) -> frozenset[str]:
        """Of its own images and their sources, since an sCT lies in the frame of its source."""
        return self.parent_uids.union(instance_uid for _, instance_uid in self.images)

    @property
    def frame_uid(self) -> str:
        """The FrameOfReferenceUID, or an empty string."""
        return str(self.header.get("FrameOfReferenceUID") or "")


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array, and the 4×4 affine from its indices to RAS millimetres, as in nibabel."""

    data: np.ndarray
    affine: np.ndarray
    source: Source | None = None
    findings: tuple[Finding, ...] = ()  # from reading the file
    provenance: Provenance | None = None  # set if this is an sCT that sct made
    is_simulated: bool = False  # whether a simulated.json marks its file

    def __post_init__(self) -> None:
        data, affine = np.asarray(self.data), np.asarray(self.affine, np.float64)
        if data.ndim != 3 or not data.size or data.dtype.kind not in "biuf":
            raise InputError(f"expected a 3D array of numbers, not {data.dtype} {data.shape}")
        if data.dtype.kind == "f" and not np.isfinite(data).all():
            raise InputError(f"{np.sum(~np.isfinite(data))} voxels are NaN or infinite")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or not np.linalg.det(affine):
            raise InputError("the affine is not an invertible 4×4 matrix")
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "affine", affine)

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def with_data(self, data: np.ndarray) -> "Volume":
        return replace(self, data=data)

    def to_indices(self, points_mm: np.ndarray) -> np.ndarray:
        """Map (..., 3) points in RAS mm to fractional voxel indices."""
        return transform_points(np.linalg.inv(self.affine), points_mm)

    def shares_grid(self, other: "Volume") -> bool:
        """Whether all voxels coincide, to a hundredth of a voxel."""
        if self.data.shape != other.data.shape:
            return False
        drift_mm = np.abs(self.affine - other.affine)[:3] @ [*self.data.shape, 1]
        return bool(drift_mm.max() < 0.01 * self.spacing_mm.min())


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a 4×4 affine `matrix` to (..., 3) `points`."""
    return np.asarray(points @ matrix[:3, :3].T + matrix[:3, 3])
