"""The beams that thickness is measured along, from what the user gave as a target."""

from pathlib import Path

import numpy as np

from sct.errors import InputError, about
from sct.imaging.scan import Body
from sct.io.images import image_suffix, load_mask
from sct.pipelines.translation import PlanningCt
from sct.preprocessing.geometry import same_voxels
from sct.thickness import ANGLES, Beams, points_in
from sct.volume import LPS_TO_RAS, Volume, transform_points


def find_beams(
    target: str | None,
    structure: str | None,
    scan: Volume,
    body: Body,
    planning_ct: PlanningCt | None,
    position: str | None = None,
) -> tuple[Beams, str]:
    """The beams, and a description of their target. `position` defaults to HFS."""
    if target is None:
        points_mm, words = middle_of(body), "the middle of the body, since no target was given"
    else:
        points_mm, words, on_scan = _read(
            target, structure, scan, planning_ct.volume if planning_ct else scan
        )
        if planning_ct and not on_scan:
            points_mm = transform_points(np.linalg.inv(planning_ct.alignment.matrix), points_mm)
            words += ", moved along with the planning CT"
    _require_inside(points_mm, body)
    stated = f"the position {position}" if position else "the position HFS, which is assumed"
    return Beams(points_mm, ANGLES, position or "HFS"), f"{words}, with angles for {stated}"


def middle_of(body: Body) -> np.ndarray:
    """(1, 3): the voxel of the middle slice that lies nearest to its centre."""
    index = np.flatnonzero(body.filled)[body.filled.sum() // 2]
    pixels = np.argwhere(body.mask[index])
    nearest = pixels[np.square(pixels - pixels.mean(0)).sum(1).argmin()]
    return (body.image.affine @ [index, *nearest, 1])[None, :3]


def _read(
    target: str, structure: str | None, scan: Volume, grid: Volume
) -> tuple[np.ndarray, str, bool]:
    if not (path := Path(target)).exists():
        if structure:
            raise InputError(f"--target {target}: is no file, so it has no --target-structure")
        try:
            x, y, z = map(float, target.split(","))
        except ValueError:
            raise InputError(f"--target {target}: is neither a file nor X,Y,Z in mm") from None
        return (LPS_TO_RAS @ [x, y, z, 1])[None, :3], f"the point ({x:g}, {y:g}, {z:g}) mm", False
    if not structure and not image_suffix(path):
        raise InputError(f"{path}: name the target in it with --target-structure")
    mask = load_mask(path, grid, structure)
    with about(path):
        on_scan = same_voxels(mask, scan) and not same_voxels(mask, grid)
        return points_in(mask), structure or path.name, on_scan


def _require_inside(points_mm: np.ndarray, body: Body) -> None:
    voxels = np.rint(body.image.to_indices(points_mm))
    within = ((voxels >= 0) & (voxels < body.mask.shape)).all(1)
    if not within.all() or body.mask[*voxels.astype(int).T].mean() < 0.5:
        raise InputError("the target reaches beyond the scanned body; a point is in DICOM's mm")
