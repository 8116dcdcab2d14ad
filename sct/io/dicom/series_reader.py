"""Reading a DICOM series. Geometry comes from positions, never from names or numbers."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import pixel_array

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.io.background import find_border_regions
from sct.io.dicom.discovery import (
    get_file_name,
    get_referenced_uids,
    read_datasets,
    wrap_parse_errors,
)
from sct.io.dicom.frames import Frame, read_frames, split_stacks
from sct.io.dicom.series_writer import read_provenance
from sct.io.dicom.slice_geometry import compute_stack_geometry, resample_stack
from sct.io.limits import volume_shape
from sct.volume import AIR_HU, LPS_TO_RAS, Source, Volume

IMAGE_CLASSES = {
    uid.CTImageStorage: "CT",
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.MRImageStorage: "MR",
    uid.EnhancedMRImageStorage: "MR",
    uid.LegacyConvertedEnhancedMRImageStorage: "MR",
}
SECONDARY_CAPTURE_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)
# A padding value in this range may also occur in the patient.
TISSUE_RANGE_HU = (AIR_HU, 3071.0)
SELECTION_ADVICE = "select one with --series, or --ct-series for a real CT"


def read_series(path: Path, series: str | None = None) -> Volume:
    """Return a volume indexed (column, row, slice).

    Args:
        path: A file, or a directory that is searched at any depth.
        series: A SeriesNumber, a SeriesInstanceUID, or the name of a stack within a series.
    """
    with wrap_parse_errors("a header"):
        frames, references = _select_stack(path, series)
        geometry = compute_stack_geometry(frames)
        source = _create_source(path, frames)
        provenance = read_provenance(frame.dataset for frame in frames)
    findings = list(geometry.findings)
    for frame in references:
        message = f"{get_file_name(frame.dataset)} is not parallel to the slices, and was ignored."
        findings.append(Finding(Code.IMAGE_IGNORED, Severity.INFO, message))
    data = resample_stack(_read_pixels(frames, source.modality), geometry)
    return Volume(data.T, LPS_TO_RAS @ geometry.affine, source, tuple(findings), provenance)


def read_source(path: Path) -> Source:
    """Return the identity of the one series at `path`, without decoding its pixels."""
    with wrap_parse_errors("a header"):
        return _create_source(path, _select_stack(path, None)[0])


def _create_source(path: Path, frames: Sequence[Frame]) -> Source:
    datasets = [frame.dataset for frame in frames]
    parents = (get_referenced_uids(dataset.get("SourceImageSequence")) for dataset in datasets)
    return Source(
        modality=_get_modality(datasets[0]),
        header=datasets[0],
        images=[(str(each.SOPClassUID), str(each.SOPInstanceUID)) for each in datasets],
        path=path.absolute(),
        parent_uids=frozenset().union(*parents),
    )


def _get_modality(dataset: Dataset) -> str:
    """Return "CT" or "MR" for an image of a volume, and otherwise an empty string."""
    with wrap_parse_errors(get_file_name(dataset)):
        meta_class = dataset.file_meta.get("MediaStorageSOPClassUID")
        sop_class = dataset.get("SOPClassUID") or meta_class
        lacks_uid = "SOPInstanceUID" not in dataset
        if (lacks_uid and sop_class != uid.MediaStorageDirectoryStorage) or (
            meta_class in IMAGE_CLASSES and not sop_class.keyword
        ):
            raise InputError(f"{get_file_name(dataset)} is damaged or cut short")
        if "LOCALIZER" in (dataset.get("ImageType") or ()):
            return ""
        if sop_class in SECONDARY_CAPTURE_CLASSES:
            # Screenshots and dose reports have no position, or 8-bit pixels.
            has_geometry = "PerFrameFunctionalGroupsSequence" in dataset or all(
                dataset.get(keyword) for keyword in ("ImagePositionPatient", "PixelSpacing")
            )
            is_volume = has_geometry and dataset.get("BitsAllocated", 0) > 8
            return dataset.Modality if is_volume and dataset.get("Modality") in ("CT", "MR") else ""
        return IMAGE_CLASSES.get(sop_class, "")


def _select_stack(path: Path, selector: str | None) -> tuple[list[Frame], list[Frame]]:
    """Return the sorted frames of the selected stack, and its series' reference images."""
    by_uid = defaultdict(list)
    for dataset in filter(_get_modality, read_datasets(path)):
        # Skipping a damaged first or last slice would shorten the volume unnoticed.
        if "PixelData" not in dataset:
            raise InputError(f"{get_file_name(dataset)} is damaged or cut short: it has no pixels")
        by_uid[str(dataset.get("SeriesInstanceUID"))].append(dataset)
    if not by_uid:
        raise InputError("holds no DICOM CT, CBCT or MR images")

    # A stack's name is the series' number or UID, a hyphen, and what distinguishes the stack.
    series_name, hyphen, stack_name = (selector or "").partition("-")
    if selector and selector in by_uid:
        series_name, hyphen, stack_name = selector, "", ""
    numbers = {key: str(datasets[0].get("SeriesNumber")) for key, datasets in by_uid.items()}
    selected = [key for key in by_uid if selector is None or series_name in (key, numbers[key])]
    if len(selected) != 1:
        problem = "holds several series" if selected else f"holds no series {selector}"
        lines = [
            f"number {numbers[key]}: {_get_modality(datasets[0])}, {len(datasets)} files, "
            f"{datasets[0].get('SeriesDescription', '')!r}, UID {key}"
            for key, datasets in by_uid.items()
        ]
        raise InputError("\n  ".join([f"{problem}; {SELECTION_ADVICE}, by number or UID:", *lines]))

    datasets = by_uid[selected[0]]
    frame_count = sum(int(dataset.get("NumberOfFrames") or 1) for dataset in datasets)
    volume_shape((datasets[0].Columns, datasets[0].Rows, frame_count))
    stacks, references = split_stacks([f for dataset in datasets for f in read_frames(dataset)])
    if hyphen + stack_name not in stacks:
        problem = f"has no stack {selector}" if hyphen else "has several stacks in one series"
        prefix = series_name or numbers[selected[0]]
        lines = [f"{prefix}{name}: {len(frames)} slices" for name, frames in stacks.items()]
        raise InputError("\n  ".join([f"{problem}; {SELECTION_ADVICE}, by name:", *lines]))
    return stacks[hyphen + stack_name], references


def _read_pixels(frames: Sequence[Frame], modality: str) -> np.ndarray:
    """Return rescaled (frames, rows, columns) values, with any declared padding as air."""
    values = np.empty((len(frames), *frames[0].size[::-1]), np.float32)
    by_file = defaultdict(list)
    for frame, plane in zip(frames, values, strict=True):
        by_file[id(frame.dataset)].append((frame, plane))
    for members in by_file.values():
        dataset = members[0][0].dataset
        with wrap_parse_errors(get_file_name(dataset)):
            stored = _decode_pixels(dataset).reshape(-1, *values.shape[1:])
            for frame, plane in members:
                if modality == "CT":
                    _validate_rescale_type(frame)
                slope, intercept = frame.get_rescale()
                np.multiply(stored[frame.index], np.float32(slope), out=plane)
                plane += intercept
                if dataset.get("PixelPaddingValue") is not None:
                    padding = _find_padding(dataset, stored[frame.index], plane)
                    plane[padding] = AIR_HU if modality == "CT" else 0
            del dataset.PixelData
    return values


def _decode_pixels(dataset: Dataset) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        return pixel_array(dataset)
    except (NotImplementedError, RuntimeError, ValueError) as error:
        if syntax.is_transfer_syntax and not syntax.is_compressed:
            raise
        raise InputError(
            f"{get_file_name(dataset)}: its {dataset.get('BitsStored')}-bit pixels in the transfer "
            f"syntax {syntax.name} cannot be decoded; export the series uncompressed "
            f"({str(error).splitlines()[-1].strip()})"
        ) from error


def _validate_rescale_type(frame: Frame) -> None:
    unit = str(frame.get_value("PixelValueTransformationSequence", "RescaleType") or "HU")
    # GDCM writes US, for unspecified, on any CT. Such values are checked when the body is found.
    if not unit.strip().upper().startswith(("HU", "HOUN", "US")):
        raise InputError(
            f"{get_file_name(frame.dataset)} has RescaleType={unit!r}; expected HU. "
            "Export the series in Hounsfield units"
        )


def _find_padding(dataset: Dataset, stored: np.ndarray, rescaled: np.ndarray) -> np.ndarray:
    """Return the pixels from PixelPaddingValue to PixelPaddingRangeLimit (PS3.3 C.7.5.1.1.2)."""
    limits = [dataset.PixelPaddingValue, dataset.get("PixelPaddingRangeLimit")]
    # Writers confuse the VRs US and SS, so the bits are read with the pixels' own sign.
    bounds = np.array([limit for limit in limits if limit is not None]).astype(stored.dtype)
    padding = (stored >= bounds.min()) & (stored <= bounds.max())
    ambiguous = padding & (rescaled > TISSUE_RANGE_HU[0]) & (rescaled <= TISSUE_RANGE_HU[1])
    if ambiguous.any():
        return padding & (~ambiguous | find_border_regions(padding[None])[0])
    return np.asarray(padding)
