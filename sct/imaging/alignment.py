"""The treated position: the rigid transform between a CBCT and its planning CT.

It is the clinic's decision. sct's own bone match is used only where the export has none.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.imaging.registration import (
    BoneMatcher,
    RegistrationError,
    compute_angle_degrees,
    get_center_mm,
)
from sct.imaging.scan import Body, validate_not_synthetic
from sct.io.dicom.identity import validate_same_patient
from sct.io.dicom.spatial_registration import find_registration, read_registration
from sct.preprocessing.geometry import covered, move_volume
from sct.preprocessing.itk_images import to_image
from sct.volume import LPS_TO_RAS, Volume, transform_points

METHODS = ("auto", "none", "bone")
# A bone match that differs by the first pair of values is reported, and by the second needs review.
REPORTED_MM, REPORTED_DEGREES = 2.0, 1.5
REVIEW_MM, REVIEW_DEGREES = 25.0, 10.0
MIN_OVERLAP = 0.1


class AlignmentSource(StrEnum):
    REGISTRATION_OBJECT = auto()
    FRAME_OF_REFERENCE = auto()
    NONE = auto()
    BONE = auto()


DESCRIPTIONS = {
    AlignmentSource.REGISTRATION_OBJECT: "the DICOM registration object",
    AlignmentSource.FRAME_OF_REFERENCE: "the shared frame of reference",
    AlignmentSource.NONE: "the coordinates as given (--registration none)",
    AlignmentSource.BONE: "sct's own bone match",
}


@dataclass(frozen=True)
class Alignment:
    source: AlignmentSource
    matrix: np.ndarray  # from the CBCT's RAS mm to the CT's
    center_mm: np.ndarray  # of the CBCT's body, in RAS
    correlation: float  # of the two scans' features at this position
    findings: tuple[Finding, ...]

    @property
    def translation_mm(self) -> np.ndarray:
        """The displacement of the body's centre, along DICOM's x, y and z."""
        shift_mm = transform_points(self.matrix, self.center_mm) - self.center_mm
        return np.asarray(LPS_TO_RAS[:3, :3] @ shift_mm)

    @property
    def rotation_degrees(self) -> np.ndarray:
        """The rotations about DICOM's fixed x, y and z axes, applied in that order."""
        rotation = (LPS_TO_RAS @ self.matrix @ LPS_TO_RAS)[:3, :3]
        return np.asarray(Rotation.from_matrix(rotation).as_euler("xyz", degrees=True))

    def describe(self) -> str:
        shifts, angles = (
            ", ".join(f"{round(value, 1) + 0.0:.1f}" for value in values)
            for values in (self.translation_mm, self.rotation_degrees)
        )
        return (
            f"The planning CT is aligned by {DESCRIPTIONS[self.source]}: "
            f"a translation of ({shifts}) mm and a rotation of ({angles}) degrees."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source.value,
            "matrix": (LPS_TO_RAS @ self.matrix @ LPS_TO_RAS + 0.0).tolist(),
            "translation_mm": (self.translation_mm + 0.0).tolist(),
            "rotation_degrees": (self.rotation_degrees + 0.0).tolist(),
        }


def align_planning_ct(
    cbct: Volume, cbct_body: Body, ct: Volume, ct_body: Body, registration: str = "auto"
) -> Alignment:
    """Check that the two scans belong together, and return the treated position.

    Args:
        cbct: The scan, whose DICOM header is used if it has one.
        cbct_body: Its `find_body`.
        ct: The planning CT.
        ct_body: Its `find_body`.
        registration: The path of a REG object; "none" if the coordinates already agree; "bone"
            to register; or "auto" for a REG object, else a shared frame, else "bone".

    Raises:
        InputError: If the scans are of different patients, one is mirrored or synthetic, they do
            not overlap, or a bone match is needed and fails.
    """
    findings = _validate_pair(cbct, ct, ct_body)
    source, matrix, ignored = _resolve_clinical_match(cbct, ct, registration)
    findings += ignored
    center_mm = get_center_mm(cbct_body.image)
    matcher = BoneMatcher(cbct_body, ct_body)
    if matrix is None:
        match = matcher.match()
        return Alignment(source, match.matrix, center_mm, match.correlation, tuple(findings))

    overlap = covered(move_volume(ct_body.image, matrix), cbct_body.image)[cbct_body.mask].mean()
    if overlap < MIN_OVERLAP:
        raise InputError(
            f"aligned by {DESCRIPTIONS[source]}, the CT covers {overlap:.0%} of the body; "
            "give the right registration object, or --registration bone"
        )
    findings += _compare_with_bone_match(matcher, matrix, center_mm)
    correlation = matcher.compute_correlation(matrix)
    return Alignment(source, matrix, center_mm, correlation, tuple(findings))


def resample_ct(ct: Volume, grid: Volume, deformation: sitk.Transform | None = None) -> np.ndarray:
    """Return an aligned `ct` on the voxels of `grid`, with NaN outside it."""
    image = to_image(ct.with_data(ct.data.astype(np.float32, copy=False)))
    reference = to_image(grid.with_data(np.zeros(grid.data.shape, np.uint8)))
    result = sitk.Resample(
        image, reference, deformation or sitk.Transform(), sitk.sitkLinear, np.nan
    )
    return np.asarray(sitk.GetArrayFromImage(result).T)


def _validate_pair(cbct: Volume, ct: Volume, ct_body: Body) -> list[Finding]:
    validate_not_synthetic(cbct, "the CBCT")
    validate_not_synthetic(ct, "the planning CT")
    if ct_body.offset:
        raise InputError(
            f"the CT has an intensity offset of {ct_body.offset:+.0f}, so it is not in HU; "
            "expected air at -1000"
        )
    if not (cbct.source and ct.source):
        return []
    if cbct.source.images == ct.source.images or np.array_equal(cbct.data, ct.data):
        raise InputError("are the same series")
    return validate_same_patient(cbct.source.header, ct.source.header)


def _resolve_clinical_match(
    cbct: Volume, ct: Volume, registration: str
) -> tuple[AlignmentSource, np.ndarray | None, list[Finding]]:
    """Return the source, its matrix unless that is the bone match, and any ignored REG objects."""
    if registration == "none":
        return AlignmentSource.NONE, np.eye(4), []
    if registration not in METHODS:
        if not (cbct.source and ct.source):
            raise InputError(f"--registration {registration} needs both scans as DICOM series")
        given = read_registration(Path(registration), cbct.source, ct.source)
        return AlignmentSource.REGISTRATION_OBJECT, *given
    if registration == "bone" or not (cbct.source and ct.source):
        return AlignmentSource.BONE, None, []
    found, findings = find_registration(cbct.source, ct.source)
    if found is not None:
        return AlignmentSource.REGISTRATION_OBJECT, found, findings
    if cbct.source.frame_uid and cbct.source.frame_uid == ct.source.frame_uid:
        return AlignmentSource.FRAME_OF_REFERENCE, np.eye(4), findings
    message = (
        "No registration object or shared frame relates the two series, so a bone match stands "
        "in for the treated position; see --registration."
    )
    return (
        AlignmentSource.BONE,
        None,
        [*findings, Finding(Code.NO_CLINICAL_MATCH, Severity.INFO, message)],
    )


def _compare_with_bone_match(
    matcher: BoneMatcher, matrix: np.ndarray, center_mm: np.ndarray
) -> list[Finding]:
    try:
        match = matcher.match()
    except RegistrationError:
        try:
            match = matcher.match(initial=matrix)
        except RegistrationError as error:
            message = (
                "The clinical alignment is used, but the anatomy does not confirm that the two "
                f"scans belong together ({error})."
            )
            return [Finding(Code.ANATOMY_UNCONFIRMED, Severity.REVIEW, message)]
    difference = np.linalg.solve(matrix, match.matrix)
    distance_mm = np.linalg.norm(transform_points(difference, center_mm) - center_mm)
    degrees = compute_angle_degrees(difference)
    if distance_mm < REPORTED_MM and degrees < REPORTED_DEGREES:
        return []
    is_large = distance_mm > REVIEW_MM or degrees > REVIEW_DEGREES
    message = (
        f"A bone match differs from the clinical alignment by {distance_mm:.1f} mm and "
        f"{degrees:.1f} degrees. The clinical alignment is used."
    )
    return [
        Finding(Code.BONE_MATCH_DIFFERS, Severity.REVIEW if is_large else Severity.INFO, message)
    ]
