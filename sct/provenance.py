"""The record that an sCT file carries, so that `sct qc` reaches the verdict of `sct translate`."""

import base64
import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from sct.errors import InputError
from sct.findings import Finding

PREFIX = "sct-provenance-1:"
MAX_RECORD_BYTES = 2**29


@dataclass(frozen=True, eq=False)
class Provenance:
    """How a synthetic CT was made.

    Attributes:
        findings: What the translation found, other than the estimator's results.
        model_digests: The SHA-256 of each translation model's weights.
        is_simulated: Whether the source scan is simulated.
        body_mask: (slice, row, column), True for the voxels that the models translated.
        checksum: Of the sCT's voxels, which `findings` and `body_mask` describe.
        planning_series: The study and series UID of a DICOM planning CT that the sCT holds.
    """

    findings: tuple[Finding, ...]
    model_digests: tuple[str, ...]
    is_simulated: bool
    body_mask: np.ndarray = field(repr=False)
    checksum: int
    planning_series: tuple[str, ...] = ()

    def encode(self) -> str:
        """Return ASCII text that every image format can store."""
        header = {
            "findings": [finding.to_json() for finding in self.findings],
            "model_digests": self.model_digests,
            "is_simulated": self.is_simulated,
            "shape": self.body_mask.shape,
            "checksum": self.checksum,
            "planning_series": self.planning_series,
        }
        content = json.dumps(header).encode() + b"\n" + np.packbits(self.body_mask).tobytes()
        return PREFIX + base64.b64encode(zlib.compress(content)).decode()

    @classmethod
    def decode(cls, text: str) -> "Provenance | None":
        """Return None if `text` is some other metadata."""
        if not text.startswith(PREFIX):
            return None
        try:
            compressed = base64.b64decode(text.removeprefix(PREFIX))
            content = zlib.decompressobj().decompress(compressed, MAX_RECORD_BYTES)
            line, _, bits = content.partition(b"\n")
            header = json.loads(line)
            mask = np.unpackbits(np.frombuffer(bits, np.uint8))[: np.prod(header["shape"])]
            return cls(
                findings=tuple(map(Finding.from_json, header["findings"])),
                model_digests=tuple(header["model_digests"]),
                is_simulated=header["is_simulated"],
                body_mask=mask.view(bool).reshape(header["shape"]),
                checksum=header["checksum"],
                planning_series=tuple(header["planning_series"]),
            )
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            raise InputError(
                f"its sCT provenance record is damaged or from a newer sct ({error})"
            ) from error


def compute_checksum(axial_hu: np.ndarray) -> int:
    """Return the CRC-32 of (slice, row, column) voxels rounded to whole HU, as in DICOM."""
    checksum = 0
    for plane in axial_hu:
        checksum = zlib.crc32(np.rint(plane).astype("<i4", order="C"), checksum)
    return checksum
