"""The files beside an sCT whose names the user did not choose.

Each says which output it belongs to, and only that output's command replaces or removes it.
"""

import os
import zlib
from pathlib import Path

import numpy as np

from sct.errors import InputError
from sct.io import nifti
from sct.io.images import image_suffix
from sct.preprocessing.geometry import onto_grid, to_axial
from sct.volume import Volume

REPORT_SIGNATURES = (b"<title>Synthetic CT report</title>", b"<footer>Made by sct ")


def get_filled_mask_path(output: Path) -> Path:
    """The mask lies beside the output, since a DICOM directory must hold nothing else."""
    output = output.absolute()
    stem = output.name[: len(output.name) - len(image_suffix(output) or "")]
    return output.with_name(f"{stem}_filled.nii.gz")


def write_filled_mask(path: Path, output: Path, axial_mask: np.ndarray, scan: Volume) -> None:
    mask = onto_grid(to_axial(scan).with_data(axial_mask.view(np.uint8)), scan)
    nifti.write(mask, path, _describe_owner(output))


def validate_filled_mask(output: Path) -> None:
    path = get_filled_mask_path(output)
    if path.exists() and not _has_own_filled_mask(output):
        raise InputError(
            f"{path}: is not the filled mask of {output.name}, so it is kept even with --force; "
            "move it, or choose another output name"
        )


def validate_patient_report(path: Path) -> None:
    if path.exists() and not _is_patient_report(path):
        raise InputError(f"{path}: is not a report of sct, so it is kept even with --force")


def remove_outdated(output: Path, report: Path | None) -> None:
    """Remove the filled mask and the `report` of an earlier result at `output`."""
    if _has_own_filled_mask(output):
        get_filled_mask_path(output).unlink()
    if report and _is_patient_report(report):
        report.unlink()


def _describe_owner(output: Path) -> str:
    return f"sct: planning CT voxels of the output {zlib.crc32(os.fsencode(output.name)):08x}"


def _has_own_filled_mask(output: Path) -> bool:
    return nifti.read_description(get_filled_mask_path(output)) == _describe_owner(output)


def _is_patient_report(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return all(signature in content for signature in REPORT_SIGNATURES)
