"""From raw exports to a training pair on the CBCT's grid."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sct.data.cases import Case, find_cases, get_role, validate_unique_roles
from sct.data.survey import REGISTRATION, voxel_digest
from sct.errors import InputError, about
from sct.findings import serialize_findings
from sct.imaging.alignment import Alignment, AlignmentSource, align_planning_ct, resample_ct
from sct.imaging.intensity import convert_to_hu
from sct.imaging.planning_ct import resample_planning_ct
from sct.imaging.registration import compute_angle_degrees, compute_deformation
from sct.imaging.scan import Body, find_body
from sct.io.files import atomic, write_json
from sct.io.images import load, load_mask, save
from sct.io.outputs import reserve_outputs
from sct.preprocessing.geometry import move_volume, to_axial
from sct.volume import AIR_HU, Volume
from sct.workflows.batch import for_each, validate_batch_registration

log = logging.getLogger(__name__)
IMAGES = ("cbct.nii.gz", "ct.nii.gz", "mask.nii.gz")
PICTURE = "checkerboard.png"
RIGID_LABELS = {
    AlignmentSource.REGISTRATION_OBJECT: "registration object",
    AlignmentSource.FRAME_OF_REFERENCE: "frame of reference",
    AlignmentSource.NONE: "none",
    AlignmentSource.BONE: "computed",
}


@dataclass(frozen=True)
class PairPaths:
    cbct: Path
    ct: Path
    mask: Path | None = None
    structure: str | None = None
    series: str | None = None
    ct_series: str | None = None
    registration: str | None = None


def prepare(paths: PairPaths, directory: Path, deformable: bool, force: bool) -> dict[str, Any]:
    """Write the pair into `directory`, and return the content of its registration.json."""
    for entry in directory.glob("*"):
        if get_role(entry) in ("cbct", "ct", "mask") and entry.name not in IMAGES:
            raise InputError(
                f"{directory}: holds {entry.name}, which the pair's own {get_role(entry)}.nii.gz "
                "would make ambiguous; choose another directory"
            )
    outputs = [directory / name for name in (*IMAGES, PICTURE, REGISTRATION)]
    with reserve_outputs(outputs, force, inputs=[paths.cbct, paths.ct, paths.mask]):
        cbct = load(paths.cbct, paths.series)
        mask = load_mask(paths.mask, cbct, paths.structure) if paths.mask else None
        with about(paths.cbct):
            body = find_body(cbct, mask)
        ct, ct_body, alignment = read_planning_ct(
            paths.ct, paths.ct_series, paths.registration, cbct, body
        )
        moved = move_volume(convert_to_hu(to_axial(ct), ct_body.scale), alignment.matrix)
        with about(paths.cbct):
            hu = resample_ct(moved, cbct, compute_deformation(body, moved) if deformable else None)
        measured = resample_planning_ct(ct, ct_body, alignment.matrix, cbct).measured
        images = (
            cbct,
            Volume(np.nan_to_num(hu, nan=AIR_HU), cbct.affine),
            cbct.with_data(body.mask_on(cbct) & measured & ~np.isnan(hu)),
        )
        record = {
            "registration": alignment.to_json(),
            "rigid": RIGID_LABELS[alignment.source],
            "deformable": deformable,
            "cbct_to_ct_ras_mm": alignment.matrix.tolist(),
            "degrees": compute_angle_degrees(alignment.matrix),
            "shift_mm": float(np.linalg.norm(alignment.translation_mm)),
            "correlation": alignment.correlation,
            "field_of_view_cuts_body": body.fov.is_truncated,
            "ct_sha256": voxel_digest(ct),
            **serialize_findings([*cbct.findings, *ct.findings, *alignment.findings]),
        }
        _write_pair(directory, images, body, record)
    for note in record["notes"]:
        log.warning(note)
    log.info("%s Wrote %s; look at its %s", alignment.describe(), directory, PICTURE)
    return record


def prepare_cohort(
    root: Path, output: Path, registration: str | None, deformable: bool, force: bool
) -> dict[str, Any]:
    """Each patient's directory holds a `cbct` and a `ct`, and optionally a `mask` and a REG."""
    validate_batch_registration(root, registration)
    if output.resolve() == root.resolve():
        raise InputError(f"{output}: is also an input")

    def prepare_case(case: Case) -> dict[str, Any]:
        if not (case.source and case.ct):
            raise InputError(f"has no {'ct' if case.source else 'cbct'}")
        validate_unique_roles(case.files)
        mask = Path(case.mask) if case.mask else None
        paths = PairPaths(Path(case.source), Path(case.ct), mask, registration=registration)
        return prepare(paths, output / case.id, deformable, force)

    cases = find_cases(root, prefer_deformed=False)
    results, failures = for_each({case.id: case for case in cases}, prepare_case)
    return {"patients": results, "failed": failures}


def read_planning_ct(
    path: Path, series: str | None, registration: str | None, cbct: Volume, cbct_body: Body
) -> tuple[Volume, Body, Alignment]:
    ct = load(path, series)
    with about(path):
        body = find_body(ct, kind="ct")
    with about(f"the CBCT and {path}"):
        return ct, body, align_planning_ct(cbct, cbct_body, ct, body, registration or "auto")


def _write_pair(
    directory: Path, images: tuple[Volume, ...], body: Body, record: dict[str, Any]
) -> None:
    from sct.reports.figures import checkerboard

    with atomic(directory / REGISTRATION) as staged:
        for name, image in zip(IMAGES, images, strict=True):
            save(image, staged.with_name(name))
        staged.with_name(PICTURE).write_bytes(checkerboard(body.image, body.like(images[1]).image))
        write_json(staged, record)
