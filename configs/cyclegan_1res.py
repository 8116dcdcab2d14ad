"""CycleGAN-1Res (FQGA paper, section 8.1): one residual block, 200 shuffled epochs.

sct train --config=cyclegan_1res --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.model.blocks = 1
    return config
