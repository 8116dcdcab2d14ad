"""A U-Net of about the SynthRAD winners' size and training, for a GPU.

sct train --config=unet_large --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import unet


def get_config() -> ConfigDict:
    config = unet()
    config.model.update(width=2.5, levels=6, blocks=2, fold=1)
    config.train.update(epochs=400, batch=16, patch=256, learning_rate=1e-3, warp=0.3)
    return config
