"""CycleGAN-multi-1 (FQGA paper, section 5.1): one shuffled epoch.

sct train --config=cyclegan_multi_1 --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.train.epochs = 1
    return config
