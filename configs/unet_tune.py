"""Fine-tunes a U-Net on a new centre's few patients.

sct train --config=unet_tune --config.data.root=DIR --config.model.pretrained=MODEL
"""

from ml_collections import ConfigDict

from sct.config import REQUIRED, unet


def get_config() -> ConfigDict:
    config = unet()
    config.model.pretrained = REQUIRED
    config.train.update(epochs=8, steps=64, learning_rate=1e-3)
    return config
