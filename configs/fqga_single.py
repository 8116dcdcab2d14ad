"""FQGA-single (FQGA paper, section 9.1): one FQGA layer, one epoch of SEM.

sct train --config=fqga_single --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import fqga


def get_config() -> ConfigDict:
    return fqga()
