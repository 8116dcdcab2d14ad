"""CycleGAN-multi (FQGA paper, section 5.1): 200 shuffled epochs.

sct train --config=cyclegan_multi --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    return cyclegan()
