"""The 2D frames of DICOM images, and their grouping into stacks that each form one volume."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue

from sct.errors import InputError
from sct.io.dicom.discovery import get_file_name, wrap_parse_errors

# Exports round positions, often to 0.1 mm.
TOLERANCE_MM = 0.11
SAME_POSITION_MM = 0.01
# What can tell apart frames at one position: a label, the functional group and the keyword.
STACK_ATTRIBUTES = (
    ("echo", "MREchoSequence", "EchoNumbers"),
    ("echo-time", "MREchoSequence", "EchoTime"),
    ("echo-time", "MREchoSequence", "EffectiveEchoTime"),
    ("type", "MRImageFrameTypeSequence", "FrameType"),
    ("type", "CTImageFrameTypeSequence", "FrameType"),
    ("type", "", "ImageType"),
    ("phase", "FrameContentSequence", "TemporalPositionIndex"),
    ("phase", "", "TemporalPositionIdentifier"),
    ("phase", "RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
    ("phase", "CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("b-value", "MRDiffusionSequence", "DiffusionBValue"),
    ("acquisition", "", "AcquisitionNumber"),
    ("acquisition", "FrameContentSequence", "FrameAcquisitionNumber"),
    ("stack", "FrameContentSequence", "StackID"),
    ("trigger-time", "", "TriggerTime"),
    ("kernel", "CTReconstructionSequence", "ConvolutionKernel"),
    ("comment", "", "ImageComments"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    dataset: Dataset
    index: int  # within its file
    groups: Sequence[Dataset]  # its own functional groups, then the shared ones
    position: np.ndarray  # LPS mm, of the first pixel
    steps: np.ndarray  # (2, 3): LPS mm to the next column, and to the next row

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)

    @property
    def size(self) -> tuple[int, int]:
        return int(self.dataset.Columns), int(self.dataset.Rows)

    def get_value(self, macro: str, keyword: str) -> Any:
        return _get_value(self.dataset, self.groups, macro, keyword)

    def get_rescale(self) -> tuple[float, float]:
        """Return the slope and the intercept."""
        slope = self.get_value("PixelValueTransformationSequence", "RescaleSlope")
        intercept = self.get_value("PixelValueTransformationSequence", "RescaleIntercept")
        return float(slope or 1), float(intercept or 0)


def read_frames(dataset: Dataset) -> list[Frame]:
    name = get_file_name(dataset)

    def read_frame(index: int, groups: Sequence[Dataset]) -> Frame:
        spacing = _get_value(dataset, groups, "PixelMeasuresSequence", "PixelSpacing")
        position = _get_value(dataset, groups, "PlanePositionSequence", "ImagePositionPatient")
        axes = _get_value(dataset, groups, "PlaneOrientationSequence", "ImageOrientationPatient")
        row_spacing, column_spacing = map(float, spacing)
        if min(row_spacing, column_spacing) <= 0:
            raise InputError(f"{name} has a PixelSpacing that is not positive")
        steps = np.array(axes, float).reshape(2, 3) * [[column_spacing], [row_spacing]]
        return Frame(dataset, index, groups, np.array(position, float).reshape(3), steps)

    with wrap_parse_errors(name):
        if dataset.get("PhotometricInterpretation") != "MONOCHROME2":
            raise InputError(f"{name} is a colour or inverted picture, not HU")
        shared = list(dataset.get("SharedFunctionalGroupsSequence") or ())
        per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
        groups_by_frame = [[group, *shared] for group in per_frame] or [shared]
        if len(groups_by_frame) != int(dataset.get("NumberOfFrames") or 1):
            raise InputError(f"{name} does not give a position for each of its frames")
        return [read_frame(index, groups) for index, groups in enumerate(groups_by_frame)]


def split_stacks(frames: Sequence[Frame]) -> tuple[dict[str, list[Frame]], list[Frame]]:
    """Split the frames of one series.

    Returns:
        The stacks by name, each sorted along its normal; a sole stack has the name "". Then the
        reference images, which are single frames that are not parallel to any stack.
    """
    planes = _group_by_plane(frames)
    volumes = [plane for plane in planes if len(plane) > 1] or planes
    references = [plane[0] for plane in planes if plane not in volumes]
    for frame in references:
        # Dropping a parallel frame would shorten the volume or leave a gap.
        for volume in volumes:
            if abs(frame.normal @ volume[0].normal) > 0.99:
                names = f"{get_file_name(volume[0].dataset)} and {get_file_name(frame.dataset)}"
                raise InputError(f"{names} differ in size, pixel spacing or orientation")
    stacks = {}
    for number, volume in enumerate(volumes, 1):
        prefix = f"-geometry-{number}" if len(volumes) > 1 else ""
        for name, stack in _split_by_attributes(_sort_frames(volume)).items():
            stacks[prefix + name] = stack
    return stacks, references


def get_slice_positions(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's position along the normal, in mm."""
    return np.array([frame.position for frame in frames]) @ frames[0].normal


def _get_value(dataset: Dataset, groups: Sequence[Dataset], macro: str, keyword: str) -> Any:
    """Look in each group's `macro` sequence, then in the group itself, then in `dataset`."""
    for group in groups:
        for item in (*((macro and group.get(macro)) or ()), group):
            if keyword in item:
                return item.get(keyword)
    return dataset.get(keyword)


def _group_by_plane(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group frames of equal size, pixel spacing and orientation."""
    planes: list[list[Frame]] = []
    for frame in frames:
        for plane in planes:
            drift_mm = np.abs(frame.steps - plane[0].steps).max() * max(frame.size)
            if frame.size == plane[0].size and drift_mm <= TOLERANCE_MM:
                plane.append(frame)
                break
        else:
            planes.append([frame])
    return planes


def _sort_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frames[index] for index in np.argsort(get_slice_positions(frames), kind="stable")]


def _split_by_attributes(frames: list[Frame]) -> dict[str, list[Frame]]:
    """Split sorted frames until no stack has two at one position, or no attribute differs."""
    if not _count_repeats(frames):
        return {"": frames}
    for label, macro, keyword in STACK_ATTRIBUTES:
        parts = defaultdict(list)
        for frame in frames:
            parts[_format_value(frame.get_value(macro, keyword))].append(frame)
        # An attribute that changes along the stack, as AcquisitionNumber may, gives short parts.
        position_count = len(frames) - _count_repeats(frames)
        if len(parts) > 1 and 2 * max(map(len, parts.values())) > position_count:
            return {
                f"-{label}-{value}{suffix}": stack
                for value, part in sorted(parts.items())
                for suffix, stack in _split_by_attributes(part).items()
            }
    return {"": _remove_copies(frames)}


def _count_repeats(frames: Sequence[Frame]) -> int:
    return int(np.count_nonzero(np.diff(get_slice_positions(frames)) < SAME_POSITION_MM))


def _format_value(value: Any) -> str:
    values = value if isinstance(value, MultiValue | list) else [value]
    text = "-".join(str(item) for item in values if item not in ("ORIGINAL", "PRIMARY"))
    return re.sub(r"[^\w.]+", "-", text).strip("-").lower()


def _remove_copies(frames: Iterable[Frame]) -> list[Frame]:
    """Keep one of the frames that have the same position and the same pixels."""
    unique: dict[tuple, Frame] = {}
    digests: dict[int, bytes] = {}
    for frame in frames:
        if (key := id(frame.dataset)) not in digests:
            digests[key] = hashlib.sha256(frame.dataset.PixelData).digest()
        unique.setdefault((*frame.position, frame.index, frame.get_rescale(), digests[key]), frame)
    return list(unique.values())
