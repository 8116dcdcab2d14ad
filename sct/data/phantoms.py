"""Generated patients: a CT of a made-up body, and a simulated scan of it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from sct.data.simulation import draw_acquisition, reconstruct
from sct.io.files import atomic, write_json
from sct.io.images import SIMULATION_MARKER, save
from sct.volume import AIR_HU, Volume

FIELD_MM, SLICE_MM = 280.0, 3.0
CENTRES = "ABC"


def write_phantoms(
    root: Path, count: int, shape: tuple[int, ...], seed: int, source: str = "cbct"
) -> None:
    """A data set named like SynthRAD's. As there, one centre stores its CBCTs with +1000."""
    with atomic(root) as staged:
        for index in range(count):
            centre = CENTRES[index % len(CENTRES)]
            folder = staged / f"0X{centre}{index:03}"
            rng = np.random.default_rng([seed, index])
            ct, mask = made_up_ct(shape, rng)
            image = {"cbct": scanned, "mr": imitate_mr, "sct": imitate_sct}[source](ct, rng)
            if (source, centre) == ("cbct", "C"):
                image = image.with_data(image.data + np.int16(1000))
            for name, volume in {source: image, "ct": ct, "mask": mask}.items():
                save(volume, folder / f"{name}.nii.gz")
            write_json(
                folder / SIMULATION_MARKER, {"simulated": "phantom", "seed": seed, "index": index}
            )


def phantom(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Volume, Volume, Volume]:
    """CBCT, CT and mask of (columns, rows, slices) voxels."""
    ct, mask = made_up_ct(shape, rng)
    return scanned(ct, rng), ct, mask


def made_up_ct(shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Volume, Volume]:
    """With its mask."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij", sparse=True)
    hu, depth = _anatomy(x, y, z, rng)
    mask = ndimage.binary_dilation(depth > 0, np.ones((3, 3, 1), bool))
    spacing = np.array([-FIELD_MM / max(shape[:2])] * 2 + [SLICE_MM])
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -spacing * (np.array(shape) - 1) / 2
    return Volume(_whole(hu), affine), Volume(mask.astype(np.uint8), affine)


def scanned(ct: Volume, rng: np.random.Generator) -> Volume:
    """By scanners of one make, which see the whole body and correct little of its scatter."""
    acquisition = draw_acquisition(ct.data.T > -500, ct.spacing_mm[0], rng)
    scanner = acquisition.scanner._replace(field=1e6, scatter=rng.uniform(0.1, 0.25), blur=0.5)
    return ct.with_data(_whole(reconstruct(ct.data.T, replace(acquisition, scanner=scanner)).T))


def imitate_mr(ct: Volume, rng: np.random.Generator) -> Volume:
    """T1-like: bright fat, grey muscle and marrow, and dark bone and air."""
    signal = np.interp(ct.data, [-600, -100, 40, 250, 700], [0, 1, 0.5, 0.6, 0.05])
    noisy = np.abs(signal + rng.normal(0, 0.015, signal.shape))
    return ct.with_data(_whole(noisy * rng.uniform(300, 900)))


def imitate_sct(ct: Volume, rng: np.random.Generator) -> Volume:
    """A CT with a generator's usual faults: blurred and displaced edges, and weak bone."""
    hu = ndimage.shift(
        ct.data.astype(np.float32), [*rng.normal(0, 0.2, 2), 0], order=1, mode="nearest"
    )
    hu = ndimage.gaussian_filter(hu, [*[rng.uniform(0.3, 0.8)] * 2, 0])
    return ct.with_data(np.where(hu > 0, hu * rng.uniform(0.85, 1), hu).round().astype(np.int16))


def _anatomy(
    x: np.ndarray, y: np.ndarray, z: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """HU, and the depth below the skin, which is 1 at the centre and negative outside."""
    taper = 1 + rng.uniform(-0.08, 0.08) * z
    u, v = x / (rng.uniform(0.68, 0.82) * taper), y / (rng.uniform(0.52, 0.74) * taper)
    angle = np.arctan2(v, u)
    bumps = sum(rng.uniform(0, 0.025) * np.cos(n * angle + rng.uniform(0, 7)) for n in (2, 3, 4))
    depth = 1 + bumps - np.hypot(u, v)
    fat = rng.uniform(0.1, 0.25)
    hu = np.where(depth > fat, rng.uniform(40, 55), rng.uniform(-110, -90))

    def blob(radius: float, across: float, back: float, length: float) -> np.ndarray:
        """Squared distance from the middle of a slanted ellipsoid whose surface is at 1."""
        along = z - rng.uniform(-1, 1)
        drift, stretch = rng.normal(0, 0.08, 2), rng.uniform(0.75, 1.3)
        du, dv = (u - across - drift[0] * along) * stretch, (v - back - drift[1] * along) / stretch
        return (du**2 + dv**2) / radius**2 + (along / length) ** 2

    def somewhere(smallest: float, largest: float, length: float) -> np.ndarray:
        across, back = rng.uniform(-0.55, 0.55, 2)
        return blob(rng.uniform(smallest, largest), across, back, length)

    for _ in range(rng.integers(4, 8)):
        hu[(somewhere(0.12, 0.3, 1.2) < 1) & (depth > fat)] = rng.choice([-95, 10, 30, 65])
    for _ in range(rng.integers(2, 5)):
        hu[(somewhere(0.08, 0.2, 0.8) < 1) & (depth > fat)] = AIR_HU
    spine = blob(rng.uniform(0.17, 0.24), 0, 0.45, 4)
    for bone in [spine, *(somewhere(0.09, 0.18, 1.3) for _ in range(rng.integers(3, 6)))]:
        within = (bone < 1) & (depth > 0.08)
        hu[within] = np.where(bone[within] < 0.4, rng.uniform(150, 350), rng.uniform(700, 1300))
    hu = np.where(depth > 0, hu + rng.normal(0, 12, hu.shape), AIR_HU)
    return ndimage.gaussian_filter(hu, (0.6, 0.6, 0)), depth


def _whole(hu: np.ndarray) -> np.ndarray:
    return np.maximum(hu, AIR_HU).round().astype(np.int16)
