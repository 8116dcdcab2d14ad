"""The grain pipeline from cases to shuffled, padded slices."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grain
import numpy as np

from sct.data.cache import cached
from sct.data.cases import Case
from sct.preprocessing.geometry import covered
from sct.preprocessing.padding import Size, canvas_for, pad, unpadded
from sct.volume import AIR_HU


class Slices(NamedTuple):
    """Each (..., H, W, 1) on the canvas. Images are in [-1, 1]; `valid` is 0 on padding."""

    cbct: np.ndarray
    ct: np.ndarray
    valid: np.ndarray


class CaseSlices:
    """One case's slices, mapped from files, so that memory doesn't grow with the patients."""

    def __init__(self, case: Case, extent: Size, spacing_mm: float, cache: Path) -> None:
        self.extent = extent
        self._open = functools.partial(cached, cache, case, lambda: _read(case, spacing_mm))
        self.count = max(map(len, self._open().values()))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Slices:
        stacks = self._open()
        cbct, ct = (stacks[role][index % len(stacks[role])] for role in ("source", "ct"))
        valid = np.zeros(canvas_for(self.extent), np.float32)
        valid[unpadded(cbct.shape, self.extent)] = 1
        images = pad(cbct, self.extent), pad(ct, self.extent), valid
        return Slices(*(image[..., None] for image in images))


def shuffled(cases: Sequence[CaseSlices], seed: int) -> grain.MapDataset:
    """All slices of `cases` in one random order."""
    return grain.MapDataset.concatenate(list(map(grain.MapDataset.source, cases))).shuffle(seed)


def _read(case: Case, spacing_mm: float) -> dict[str, np.ndarray]:
    cbct = case.body("source")
    if case.aligned:
        ct = cbct.like(whole := case.read("ct"))
        # Where the CT ends it reads as air, and a generator must not learn that tissue does.
        known = np.where(covered(whole, cbct.image), cbct.image.data, AIR_HU)
        cbct = replace(cbct, image=cbct.image.with_data(known))
    else:
        ct = case.body("ct")
    hu = {role: b.at(spacing_mm).data[b.filled] for role, b in (("source", cbct), ("ct", ct))}
    return {role: np.minimum(x, 2**15 - 1).round().astype(np.int16) for role, x in hu.items()}
