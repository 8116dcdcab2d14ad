"""The U-Net for a department that has only CTs. It simulates their CBCTs as it trains.

sct train --config=unet_from_ct --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import unet


def get_config() -> ConfigDict:
    config = unet()
    config.data.source = "simulated"
    config.train.update(patch=64, epochs=20)
    return config
