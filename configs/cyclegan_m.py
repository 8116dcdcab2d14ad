"""CycleGAN-m (FQGA paper, section 9.1): FQGA's outer layers around nine residual blocks.

sct train --config=cyclegan_m --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.model.generator = "cyclegan_m"
    config.train.update(schedule="sem", epochs=1)
    return config
