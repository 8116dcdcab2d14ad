"""Faults to plant in a copy of a data set."""

import numpy as np
from scipy import ndimage

import sct


def rewrite(path, change):
    volume = sct.load(path)
    sct.save(volume.with_data(np.ascontiguousarray(change(volume.data))), path)


def exchange(a, b):
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)


def misregister(path, rng, distance_mm, degrees):
    volume = sct.load(path)
    direction = rng.normal(size=3)
    shift = distance_mm * direction / np.linalg.norm(direction) / volume.spacing_mm
    turned = ndimage.rotate(volume.data, degrees, reshape=False, order=1, mode="nearest")
    sct.save(volume.with_data(ndimage.shift(turned, shift, order=1, mode="nearest")), path)


def plant(folders):
    """Spoils the first 12 patients. Returns the verdict and a word of the reason for each."""
    ct, cbct = ([folder / f"{role}.nii.gz" for folder in folders] for role in ("ct", "cbct"))
    exchange(ct[0], cbct[0])
    rewrite(ct[1], lambda hu: hu[:, :, ::-1])
    rewrite(cbct[2], lambda hu: hu[:, :, ::-1])
    exchange(ct[3], ct[4])
    ct[5].write_bytes(ct[-1].read_bytes())
    rewrite(ct[6], lambda hu: np.random.default_rng(0).normal(0, 400, hu.shape))
    rewrite(ct[7], lambda hu: hu[::-1])
    rewrite(ct[8], lambda hu: hu + 1000)
    ct[9].write_bytes(ct[9].read_bytes()[:300])
    cbct[10].write_bytes(ct[10].read_bytes())
    rewrite(cbct[11], lambda hu: np.where(np.arange(hu.shape[2]) == 7, hu.min(), hu))
    expected = [
        ("repairable", "swapped"),
        ("repairable", "slice order"),
        ("repairable", "slice order"),
        ("repairable", folders[4].name),
        ("repairable", folders[3].name),
        ("faulty", ""),
        ("faulty", ""),
        ("faulty", "mirrored"),
        ("faulty", "not in HU"),
        ("faulty", "damaged"),
        ("faulty", "same image"),
        ("ok", "[7]"),
    ]
    return {folder.name: finding for folder, finding in zip(folders, expected, strict=False)}
