"""FQGA-triple (FQGA paper, section 14.6.2): three FQGA layers, one epoch of SEM.

sct train --config=fqga_triple --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import fqga


def get_config() -> ConfigDict:
    config = fqga()
    config.model.blocks = 3
    return config
