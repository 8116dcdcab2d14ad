"""One pass over a data set that keeps a small summary of each scan."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sct.data.anatomy import Sketch, coarse, odd_slices, sketch
from sct.data.cases import Case, validate_unique_roles
from sct.data.density import density
from sct.errors import InputError, about
from sct.imaging.intensity import convert_to_hu
from sct.imaging.pairing import PairingError
from sct.io.files import read_json
from sct.preprocessing.geometry import stored_slice_indices, to_axial
from sct.volume import Volume

# Each holds a whole patient in memory.
READERS = 2
# What `sct prepare` writes beside a pair.
REGISTRATION = "registration.json"


@dataclass(frozen=True)
class Scan:
    digest: str
    shape: tuple[int, ...]  # of the body: slices, rows, columns
    spacing_mm: tuple[float, ...]
    offset: float
    density: np.ndarray
    sketch: Sketch
    fits_mask_reversed: bool


@dataclass(frozen=True)
class Summary:
    scans: dict[str, Scan]  # by role
    odd_slices: list[int]  # along the CBCT file's own axial axis
    mismatch: str = ""  # why two DICOM series are no pair, whatever their anatomy


def survey(cases: Sequence[Case]) -> tuple[dict[Case, Summary], dict[Case, str]]:
    """The summaries, and for each case that cannot be read the reason."""
    summaries, unreadable = {}, {}
    with ThreadPoolExecutor(READERS) as pool:
        for case, result in zip(cases, pool.map(_try_summary, cases), strict=True):
            if isinstance(result, str):
                unreadable[case] = result
            else:
                summaries[case] = result
    return summaries, unreadable


def voxel_digest(volume: Volume) -> str:
    """The same in any format and axis order."""
    return hashlib.sha256(np.ascontiguousarray(to_axial(volume).data).data).hexdigest()


def original_ct(case: Case) -> set[str]:
    """The digest of the CT from which `sct prepare` resampled this one, if it did."""
    path = Path(case.ct or case.files[0]).with_name(REGISTRATION)
    record = read_json(path) if path.exists() else {}
    return {str(record["ct_sha256"])} if "ct_sha256" in record else set()


def ct_digests(case: Case) -> set[str]:
    """What a model keeps of a CT that it learned from, to know it again."""
    return {voxel_digest(case.read("ct"))} | original_ct(case)


def _try_summary(case: Case) -> Summary | str:
    try:
        return _summary(case)
    except InputError as error:
        return str(error)


def _summary(case: Case) -> Summary:
    scans, small, masks, indices = {}, {}, {}, {}
    mismatch = ""
    validate_unique_roles(case.files)
    for role in (role for role in ("source", "ct") if getattr(case, role)):
        try:
            volume = case.read(role)
        except PairingError as error:
            mismatch = str(error)
            volume = replace(case, aligned=False).read(role)
        body, axial = case.body(role, volume), to_axial(volume)
        small[role] = coarse(convert_to_hu(axial, body.scale))
        masks[role] = body.mask_on(small[role])
        indices[role], solid = stored_slice_indices(volume), small[role].data > -700
        with about(getattr(case, role)):
            scans[role] = Scan(
                voxel_digest(volume),
                (int(body.filled.sum()), *body.mask.shape[1:]),
                tuple(body.image.spacing_mm.tolist()),
                0.0 if body.scale.is_hu else body.offset,
                density(body.image.data[body.mask]),
                sketch(small[role]),
                bool((solid[::-1] & masks[role]).sum() > (solid & masks[role]).sum()),
            )
    if not case.is_pair:
        return Summary(scans, [])
    odd = odd_slices(small["source"], small["ct"], masks["source"])
    return Summary(scans, sorted(indices["source"][odd].tolist()), mismatch)
