"""Finding the patients of a data set, and reading one."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sct.errors import InputError, about
from sct.imaging.pairing import align_frames
from sct.imaging.scan import Body, find_body
from sct.io.images import image_suffix, load, load_mask
from sct.preprocessing.geometry import axial_axis, same_voxels
from sct.volume import Source, Volume

# Task digit, region and centre letters, number: 2PA001 or 2ABA002.
SYNTHRAD_ID = re.compile(r"\d([A-Z]{2,3})\d+")


@dataclass(frozen=True)
class Case:
    """The files that are read together. A repair is a changed `Case`, never a changed file."""

    id: str
    source: str | None = None  # what a model reads: a CBCT or MR, or for quality control an sCT
    ct: str | None = None
    mask: str | None = None
    reverse: str | None = None  # the role whose slice order is turned round on reading
    aligned: bool = True  # False where the CT may be another patient's
    ct_mask: str | None = None  # the mask of a CT that is not aligned
    kind: str = "cbct"  # of the source: mr, or cbct for any scan in HU

    @property
    def is_pair(self) -> bool:
        return bool(self.source and self.ct)

    @property
    def files(self) -> list[str]:
        return [file for file in (self.source, self.ct, self.mask, self.ct_mask) if file]

    @property
    def centre(self) -> str:
        """SynthRAD's region and centre, or else the folder that holds the patient's."""
        folder = Path(self.mask or self.files[0]).parent
        match = SYNTHRAD_ID.fullmatch(folder.name)
        return match[1] if match else str(folder.parent)

    def read(self, role: str) -> Volume:
        volume = load(getattr(self, role))
        if role == "ct" and self.aligned and volume.source and self.source not in (None, self.ct):
            volume = align_frames(_read_dicom_source(Path(str(self.source))), volume)
        if role == self.reverse:
            return volume.with_data(np.flip(volume.data, axial_axis(volume)))
        return volume

    def body(self, role: str, scan: Volume | None = None, kind: str | None = None) -> Body:
        """`scan` avoids reading the image again. `kind` overrides that of `find_body`."""
        kind = kind or ("ct" if getattr(self, role) == self.ct else self.kind)
        scan = scan or self.read(role)
        path = self.mask if role == "source" or self.aligned else self.ct_mask
        mask = load_mask(path, scan) if path else None
        if mask and role == "ct" and not same_voxels(mask, scan):
            mask = None  # it was drawn for the source
        with about(getattr(self, role)):
            return find_body(scan, mask, kind)


def find_cases(root: Path, source: str = "cbct", prefer_deformed: bool = True) -> list[Case]:
    """Every folder at any depth that holds a `ct`, or an image with the name `source`."""
    found = require_patients(root, (source, "ct"))
    if prefer_deformed:
        found = select_deformed_cts(found)
    kind = "mr" if source == "mr" else "cbct"
    return [Case(n, f.get(source), f.get("ct"), f.get("mask"), kind=kind) for n, f in found.items()]


def select_deformed_cts(patients: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Replace each `ct` by SynthRAD2025's deformably registered `ct_def`, where there is one."""
    return {
        name: files | {"ct": files["ct_def"]} if "ct_def" in files else files
        for name, files in patients.items()
    }


def find_cts(root: Path) -> list[Case]:
    """Each CT as its own source, from which a CBCT can be simulated."""
    found = require_patients(root, ("ct",))
    return [Case(name, f["ct"], f["ct"], f.get("mask")) for name, f in found.items()]


def require_patients(root: Path, roles: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if patients := find_patients(root, roles):
        return patients
    examples = " and ".join(f"{role}.nii.gz" for role in roles)
    raise InputError(f"{root}: holds no patient; expected folders with files such as {examples}")


def is_data_set(path: Path, roles: tuple[str, ...]) -> bool:
    """One patient's DICOM export, such as `export/ct` or `export/ID/STUDY/CT`, is no dataset."""
    found = [Path(file) for files in find_patients(path, roles).values() for file in files.values()]
    if any(file.is_file() for file in found):
        return True
    depths = [len(file.relative_to(path.absolute()).parts) for file in found]
    # Exports name a directory after the DICOM modality, which is CT for a CBCT too.
    if {get_role(file) for file in found} == {"ct"} or (len(found) == 1 and depths[0] > 2):
        return False
    return any(depth > 1 for depth in depths)


def find_patients(root: Path, roles: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """By id, the paths of `roles` and of any `mask`: image files or DICOM folders, in any case."""
    found, seen = {}, set()
    for folder, subfolders, names in os.walk(root.absolute(), followlinks=True):
        real = Path(folder).resolve()
        # Links are followed, but not round in a circle.
        subfolders[:] = [] if real in seen else sorted(s for s in subfolders if s[0] != ".")
        entries = [Path(folder, name) for name in sorted(names + subfolders)]
        files = {} if real in seen else _by_role(entries, (*roles, "mask", "ct_def"))
        seen.add(real)
        if files.keys() & set(roles):
            found[Path(folder)] = files
    uses = Counter(folder.name for folder in found)

    def name(folder: Path) -> str:
        unique = uses[folder.name] == 1 or folder == root.absolute()
        return folder.name if unique else folder.relative_to(root.absolute()).as_posix()

    return {name(folder): files for folder, files in found.items()}


def get_role(path: Path) -> str | None:
    """Return the lower-case name of an image file or a DICOM directory, without its suffix."""
    suffix = image_suffix(path) or ""
    return path.name.lower().removesuffix(suffix) if suffix or _could_be_dicom(path) else None


def validate_unique_roles(paths: Iterable[str | Path | None]) -> None:
    """Raise `InputError` if an image of a dataset's patient has a second file of the same role."""
    for path in (Path(each) for each in paths if each and Path(each).exists()):
        role = path.name.lower().removesuffix(image_suffix(path) or "")
        names = [entry.name for entry in sorted(path.parent.iterdir()) if _has_role(entry, role)]
        if len(names) > 1:
            raise InputError(f"{path.parent}: holds both {names[0]} and {names[1]}")


def _has_role(path: Path, role: str) -> bool:
    return path.name.lower().startswith(role) and get_role(path) == role


def _by_role(entries: list[Path], roles: tuple[str, ...]) -> dict[str, str]:
    """Of two files with one role this keeps the last, which `validate_unique_roles` rejects."""
    return {role: str(path) for path in entries for role in roles if _has_role(path, role)}


def _read_dicom_source(path: Path) -> Source | None:
    if image_suffix(path):
        return None
    from sct.io.dicom.series_reader import read_source

    with about(path):
        return read_source(path)


def _could_be_dicom(folder: Path) -> bool:
    """A folder named `ct` may instead hold patients."""
    return folder.is_dir() and not any(map(image_suffix, folder.rglob("*")))
