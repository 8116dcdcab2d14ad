"""Pairs on disk whose CBCT is simulated, each with a marker that says so."""

import zlib
from pathlib import Path

import numpy as np

from sct.data.cases import Case
from sct.io.files import atomic, write_json
from sct.io.images import SIMULATION_MARKER, read_simulation_kind, save
from sct.volume import AIR_HU, Volume

# In the words with which a model says what it was trained on.
SIMULATED_CBCTS = ", with simulated CBCTs"


def write_simulated(case: Case, folder: Path, seed: int) -> Case:
    """The CT, cut to its body, with a CBCT and a mask."""
    # JAX takes a second to import, which reading a marker should not wait for.
    from sct.data.simulation import draw_acquisition, reconstruct, with_grey_scale

    body, rng = case.body("ct"), np.random.default_rng([seed, zlib.crc32(case.id.encode())])
    # A CBCT's offset is told by the air around the body.
    pads = [(0, 0), (4, 4), (4, 4)]
    ct, mask = np.pad(body.image.data, pads, constant_values=AIR_HU), np.pad(body.mask, pads)
    affine = body.image.affine.copy()
    affine[:, 3] = affine @ [0, -4, -4, 1]
    acquisition = draw_acquisition(mask, body.image.spacing_mm[1], rng)
    cbct, field = reconstruct(ct, acquisition), acquisition.field(ct.shape[1:])
    cbct = with_grey_scale(cbct, np.median(cbct[field & (np.abs(ct) < 200)]), rng)
    images = {"cbct": np.where(field, cbct, AIR_HU), "ct": ct, "mask": mask & field}
    with atomic(folder) as staged:
        for name, data in images.items():
            whole = data if name == "mask" else np.minimum(data, 2**15 - 1).round().astype(np.int16)
            save(Volume(whole.T, affine[:, [2, 1, 0, 3]]), staged / f"{name}.nii.gz")
        marker = read_simulation_kind(Path(case.files[0]).parent) or "cbct"
        write_json(staged / SIMULATION_MARKER, {"simulated": marker, "seed": seed})
    return Case(case.id, str(folder / "cbct.nii.gz"), case.ct, str(folder / "mask.nii.gz"))
