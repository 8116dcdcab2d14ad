"""From a config's `model` section to networks."""

from dataclasses import dataclass

import flax.linen as nn

from sct.models import cyclegan, fqga


@dataclass(frozen=True)
class Architecture:
    generator: str = "fqga"
    blocks: int = 1
    discriminator: str = "fqga"
    width: float = 1.0
    dropout: float = 0.2

    def build_generator(self) -> nn.Module:
        return {
            "fqga": fqga.Generator(self.blocks, self.width),
            "cyclegan": cyclegan.Generator(self.blocks, self.width),
            "cyclegan_m": fqga.Generator(self.blocks, self.width, cyclegan.ResidualBlock),
        }[self.generator]

    def build_discriminator(self) -> nn.Module:
        return {
            "fqga": fqga.Discriminator(self.width, self.dropout),
            "patchgan": cyclegan.PatchGan(self.width),
        }[self.discriminator]
