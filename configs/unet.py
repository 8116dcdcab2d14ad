"""The most accurate model for registered pairs of CBCT and CT, sized for a CPU.

sct train --config=unet --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import unet


def get_config() -> ConfigDict:
    return unet()
