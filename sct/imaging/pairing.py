"""Putting a CT into the frame of the image that it is paired with, for scoring or training."""

from dataclasses import replace

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.preprocessing.geometry import move_volume
from sct.volume import Source, Volume


class PairingError(InputError):
    """Two DICOM series are each readable, but their voxels do not correspond."""


def align_frames(image: Source | None, ct: Volume) -> Volume:
    """Return `ct` in the frame of reference of `image`. Other formats are assumed to be aligned.

    Raises:
        PairingError: If the series are of different patients, or lie in different frames that no
            registration object relates.
    """
    if not (image and ct.source):
        return ct
    frame_uid = ct.source.frame_uid
    from sct.io.dicom.identity import validate_same_patient
    from sct.io.dicom.spatial_registration import find_registration

    try:
        findings = validate_same_patient(image.header, ct.source.header)
        matrix, _ = find_registration(image, ct.source)
    except InputError as error:
        raise PairingError(f"the two series {error}") from error
    if matrix is not None:
        message = "The CT was aligned by the registration object that relates the two series."
        findings.append(Finding(Code.REGISTRATION_APPLIED, Severity.INFO, message))
        ct = move_volume(ct, matrix)
    elif len({image.frame_uid, frame_uid} - {""}) > 1:
        raise PairingError(
            "the two series have different frames of reference (FrameOfReferenceUID), and no "
            "registration object relates them; export one beside them, or run `sct prepare`"
        )
    return replace(ct, source=None, findings=(*ct.findings, *findings))
