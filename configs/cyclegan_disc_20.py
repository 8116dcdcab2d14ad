"""CycleGAN-Disc-20 (FQGA paper, section 8.1): FQGA's discriminator, 20 shuffled epochs.

sct train --config=cyclegan_disc_20 --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.model.discriminator = "fqga"
    config.train.epochs = 20
    return config
