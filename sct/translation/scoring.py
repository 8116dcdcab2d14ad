"""Scoring models on patients who have a real CT."""

from dataclasses import dataclass

import numpy as np

from sct.data.cases import Case
from sct.data.density import density
from sct.imaging.scan import Body
from sct.metrics import Scores, evaluate
from sct.preprocessing.geometry import onto_grid
from sct.translation.inference import translate_body
from sct.translation.model import Model
from sct.volume import AIR_HU, Volume


@dataclass(frozen=True)
class HeldOut:
    """A pair, read once so that many models can be scored on it."""

    id: str
    body: Body
    source: Volume  # with any offset removed, or an MR on its normalised scale
    ct: Volume
    mask: Volume

    @classmethod
    def read(cls, case: Case) -> "HeldOut":
        scan = case.read("source")
        body = case.body("source", scan)
        mask = scan.with_data(body.mask_on(scan))
        if case.kind == "mr":
            source = onto_grid(body.image, scan)
        else:
            source = scan.with_data(scan.data - body.offset)
        return cls(case.id, body, source, case.read("ct"), mask)

    @property
    def water(self) -> Volume:
        """The plainest sCT: all tissue at 0 HU."""
        solid = (self.mask.data > 0.5) & (self.source.data > -700)
        return self.source.with_data(np.where(solid, 0, AIR_HU).astype(np.float32))

    def translate(self, model: Model) -> Volume:
        return onto_grid(translate_body(model, self.body), self.source)

    def score(self, image: Volume, multiscale: bool = True) -> Scores:
        return evaluate(image, self.ct, self.mask, multiscale=multiscale)

    def density(self, image: Volume) -> np.ndarray:
        return density(self.body.like(image).image.data[self.body.mask])

    def middle_slice(self, image: Volume) -> np.ndarray:
        filled = np.flatnonzero(self.body.filled)
        return self.body.like(image).image.data[filled[len(filled) // 2]].copy()
