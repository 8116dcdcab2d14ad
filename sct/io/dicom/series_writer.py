"""Writing a synthetic CT as a DICOM series that a treatment planning system can read."""

import copy
import datetime
import importlib.metadata
import io
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, config, datadict, dcmwrite, uid
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import format_number_as_ds

from sct.errors import InputError
from sct.findings import Code
from sct.io.dicom.discovery import wrap_parse_errors
from sct.preprocessing.geometry import (
    axial_axis,
    create_enclosing_grid,
    is_oblique,
    onto_grid,
    to_axial,
)
from sct.provenance import Provenance
from sct.volume import LPS_TO_RAS, Volume

FILE_NAME = re.compile(r"sct_\d+\.dcm")
DESCRIPTION = "Synthetic CT, research only"
# Type 2: present, even where the source has no value.
TYPE_2_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PatientPosition"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    "PositionReferenceIndicator",
)
# Nothing else is copied, so no private tag or outdated acquisition value can come along.
OPTIONAL_COPIED_KEYWORDS = (
    *("StudyInstanceUID", "FrameOfReferenceUID", "StudyDescription", "BodyPartExamined"),
    *("IssuerOfPatientID", "PatientAge", "PatientSize", "PatientWeight"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
# Planning systems pick their HU table by the first three.
SETTABLE = (
    *("Manufacturer", "ManufacturerModelName", "KVP", "StationName", "InstitutionName"),
    *("DeviceSerialNumber", "SeriesDescription", "SeriesNumber", "PatientPosition"),
)
SETTABLE_WITHOUT_SOURCE = (*TYPE_2_KEYWORDS, "StudyDescription", "BodyPartExamined")
PRIVATE_GROUP = 0x0073
PRIVATE_CREATOR = "SCT PROVENANCE"
MAX_DESCRIPTION_LENGTH = 64
MAX_STORED_VALUE = 2**15 - 1


def write_series(volume: Volume, directory: Path, tags: Mapping[str, str] | None = None) -> None:
    """Create `directory` with one file per axial slice. `tags` sets attributes by keyword."""
    source = volume.source
    provenance = volume.provenance
    has_source_slices = source is not None and axial_axis(volume) == 2 and not is_oblique(volume)
    if not has_source_slices:
        # Planning systems reject oblique slices.
        axial = onto_grid(volume, create_enclosing_grid(volume)) if is_oblique(volume) else volume
        axial = to_axial(axial)
        volume = Volume(axial.data.T, axial.affine[:, [2, 1, 0, 3]])
    lps = LPS_TO_RAS @ volume.affine
    spacing = volume.spacing_mm
    directions = lps[:3, :3] / spacing
    slope, intercept = _choose_rescale(volume.data)
    overrides = parse_tags(tags or {}, source is not None)
    directory.mkdir()
    with wrap_parse_errors("the source's header"):
        dataset = _series(source.header if source else None)
        dataset.update(overrides)
        _describe_contents(dataset, provenance)
        dataset.RescaleSlope = slope
        dataset.RescaleIntercept = intercept
        dataset.Columns, dataset.Rows, count = volume.data.shape
        dataset.PixelSpacing = _decimals(spacing[1], spacing[0])
        dataset.SliceThickness = _decimals(spacing[2])
        dataset.ImageOrientationPatient = _decimals(*directions.T[:2].ravel())
        references = [_reference(*image) for image in source.images] if source else []
        if references and not (has_source_slices and len(references) == count):
            dataset.SourceImageSequence = list(
                {r.ReferencedSOPInstanceUID: r for r in references}.values()
            )
            references = []
    if provenance:
        block = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR, create=True)
        block.add_new(1, "UT", provenance.encode())
    for index in range(count):
        position = (lps @ [0, 0, index, 1])[:3]
        dataset.SOPInstanceUID = uid.generate_uid(None)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = _decimals(*position)
        dataset.SliceLocation = _decimals(position @ directions[:, 2])
        if references:
            dataset.SourceImageSequence = [references[index]]
        hu = volume.data[:, :, index].T
        stored = hu if (slope, intercept) == (1, 0) else (hu - np.float32(intercept)) / slope
        pixels = np.rint(stored).astype("<i2")
        dataset.add_new("PixelData", "OW", pixels.tobytes())
        # pydicom would put a traceback into the message of a full disk.
        dcmwrite(content := io.BytesIO(), dataset, enforce_file_format=True)
        (directory / f"sct_{index + 1:04}.dcm").write_bytes(content.getbuffer())
        if provenance and not index:
            dataset.remove_private_tags()  # only the first slice holds the provenance


def is_own_slice(file: Path) -> bool:
    if not (FILE_NAME.fullmatch(file.name) and file.is_file()):
        return False
    with file.open("rb") as stream:
        return DESCRIPTION.encode() in stream.read(2**17)


def read_provenance(datasets: Iterable[Dataset]) -> Provenance | None:
    for dataset in datasets:
        if PRIVATE_CREATOR in dataset.private_creators(PRIVATE_GROUP):
            value = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR)[1].value
            # A copy in implicit VR has lost the element's type.
            return Provenance.decode(value.decode() if isinstance(value, bytes) else value)
    return None


def _choose_rescale(hu: np.ndarray) -> tuple[int, int]:
    """Return the slope and the intercept that fit `hu` into signed 16-bit pixels."""
    low = math.floor(hu.min())
    high = math.ceil(hu.max())
    if low >= -MAX_STORED_VALUE - 1 and high <= MAX_STORED_VALUE:
        return 1, 0
    # Air, at -1000 HU, stays exact.
    slope = math.ceil((high - low + 1) / (2 * MAX_STORED_VALUE - 2))
    return slope, slope * round(((high + low) / 2 + 1000) / slope) - 1000


def _describe_contents(dataset: Dataset, provenance: Provenance | None) -> None:
    """State which fraction the series shows, and whether it holds voxels of the planning CT."""
    labels = [str(dataset.AcquisitionDate)] if "AcquisitionDate" in dataset else []
    if provenance and any(finding.code == Code.FOV_EXTENDED for finding in provenance.findings):
        labels.append("+pCT")
        dataset.DerivationDescription += " It holds voxels of the planning CT."
        if provenance.planning_series:
            related = Dataset()
            related.StudyInstanceUID, related.SeriesInstanceUID = provenance.planning_series
            related.PurposeOfReferenceCodeSequence = []
            dataset.RelatedSeriesSequence = [related]
    if labels:
        text = dataset.SeriesDescription.replace(DESCRIPTION, f"{DESCRIPTION} {''.join(labels)}", 1)
        if len(text) <= MAX_DESCRIPTION_LENGTH:
            dataset.SeriesDescription = text


def _identify_acquisition(dataset: Dataset, source: Dataset) -> None:
    """Copy the acquisition's date and time, and number the series after them as MMDDhhmm."""
    moments = (
        str(source.get(f"{level}Date") or "") + str(source.get(f"{level}Time") or "")
        for level in ("Acquisition", "Series", "Content")
    )
    for moment in (str(source.get("AcquisitionDateTime") or ""), *moments):
        if match := re.match(r"((?:19|20)\d{6})(\d{4,6})?", moment):
            dataset.AcquisitionDate = match[1]
            dataset.AcquisitionTime = match[2]
            dataset.SeriesNumber = int(match[1][4:] + (match[2] or "0000")[:4])
            return
    dataset.SeriesNumber = 9000 + int(source.get("SeriesNumber") or 1) % 10**6


def parse_tags(tags: Mapping[str, str], has_source: bool) -> Dataset:
    allowed = dict.fromkeys(SETTABLE if has_source else SETTABLE + SETTABLE_WITHOUT_SOURCE)
    dataset = Dataset()
    for keyword, text in tags.items():
        if keyword not in allowed:
            raise InputError(f"{keyword} cannot be set; these can: {', '.join(allowed)}")
        if keyword == "SeriesDescription":
            text = f"{DESCRIPTION}: {text}"
        vr = datadict.dictionary_VR(keyword)
        try:
            if "\\" in text or not text.isprintable():
                raise ValueError("it holds a backslash or a control character")
            dataset.add(DataElement(keyword, vr, text, validation_mode=config.RAISE))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{keyword}: {text!r} is not a valid DICOM {vr}: {error}") from error
    return dataset


def _series(source: Dataset | None) -> Dataset:
    now = datetime.datetime.now()
    date, time = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    fixed: Any = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "DerivationDescription": f"{DESCRIPTION}. Not for diagnosis or treatment.",
        "SeriesDescription": DESCRIPTION,
        "SeriesNumber": 9001,
        "Manufacturer": "sct",
        "ManufacturerModelName": "sct",
        "SoftwareVersions": f"sct {importlib.metadata.version('sct-jax')}",
        **{f"{level}Date": date for level in ("Series", "Content", "InstanceCreation")},
        **{f"{level}Time": time for level in ("Series", "Content", "InstanceCreation")},
        "SeriesInstanceUID": uid.generate_uid(None),
        "StudyInstanceUID": uid.generate_uid(None),
        "FrameOfReferenceUID": uid.generate_uid(None),
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "RescaleIntercept": 0,
        "RescaleSlope": 1,
        "RescaleType": "HU",
        "WindowCenter": 40,
        "WindowWidth": 400,
    }
    dataset.update(
        dict.fromkeys((*TYPE_2_KEYWORDS, "Laterality", "KVP", "AcquisitionNumber")) | fixed
    )
    dataset.add_new(0x0008001C, "CS", "YES")  # SyntheticData
    if source is None:
        # A shared ID would file different people under one patient.
        dataset.PatientID = f"SCT{dataset.StudyInstanceUID[-12:]}"
        dataset.PatientName, dataset.PatientPosition = "Anonymous^", "HFS"
        dataset.StudyDate, dataset.StudyTime, dataset.StudyID = date, time, "1"
        return dataset
    source.decode()
    _identify_acquisition(dataset, source)
    for keyword in TYPE_2_KEYWORDS + OPTIONAL_COPIED_KEYWORDS:
        if source.get(keyword):
            dataset.add(copy.deepcopy(source[keyword]))
    if "BodyPartExamined" in dataset and not source.get("Laterality"):
        del dataset.Laterality  # it belongs only to a paired or an unknown body part
    elif source.get("Laterality"):
        dataset.Laterality = source.Laterality
    dataset.remove_private_tags()
    return dataset


def _reference(class_uid: str, instance_uid: str) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = class_uid, instance_uid
    return item


def _decimals(*values: float) -> list[str]:
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in values]
