"""FQGA-double (FQGA paper, section 9.1): two FQGA layers, one epoch of SEM.

sct train --config=fqga_double --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import fqga


def get_config() -> ConfigDict:
    config = fqga()
    config.model.blocks = 2
    return config
