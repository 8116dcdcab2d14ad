"""FQGA-single-20 (FQGA paper, section 7.1): 20 shuffled epochs.

sct train --config=fqga_single_20 --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import fqga


def get_config() -> ConfigDict:
    config = fqga()
    config.train.update(schedule="shuffled", epochs=20)
    return config
