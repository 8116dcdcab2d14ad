"""The U-Net for MR to CT. With model.voting it is the quality-control paper's method.

sct train --config=unet_mr --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import unet


def get_config() -> ConfigDict:
    config = unet()
    config.data.source = "mr"
    config.model.update(logarithm=True, norm=True, histogram=True)
    config.train.update(epochs=14, patch=64, warp=0.9, learning_rate=0.012, weight_decay=0.1)
    return config
