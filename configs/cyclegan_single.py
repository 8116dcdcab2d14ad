"""CycleGAN-single (FQGA paper, section 5.1): one epoch of SEM.

sct train --config=cyclegan_single --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.train.update(schedule="sem", epochs=1)
    return config
