"""The text headers of MetaImage and NRRD files, for the fields that ITK does not expose."""

import os
import re
from pathlib import Path

HEADER_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
MAX_HEADER_BYTES = 2**22


def is_metaimage(path: Path) -> bool:
    return path.suffix.lower() in (".mha", ".mhd")


def read_header(path: Path) -> bytes:
    """Return the bytes before the voxels."""
    with path.open("rb") as stream:
        start = stream.read(MAX_HEADER_BYTES)
    end = re.search(rb"ElementDataFile[^\n]*\n" if is_metaimage(path) else rb"\n\r?\n", start)
    return start[: end.end()] if end else start


def read_field(header: bytes, name_pattern: str) -> str | None:
    match = re.search(rf"(?im)^[ \t]*(?:{name_pattern})[ \t]*[=:]=?(.*)".encode(), header)
    return os.fsdecode(match[1]).strip() if match else None


def find_data_file(path: Path) -> Path | None:
    """Return the file with the voxels, if `path` is a header that names one."""
    if path.suffix.lower() not in HEADER_SUFFIXES or not path.is_file():
        return None
    name = read_field(read_header(path), "ElementDataFile|data ?file")
    return path.parent / name if name and name.upper() != "LOCAL" and "\0" not in name else None
