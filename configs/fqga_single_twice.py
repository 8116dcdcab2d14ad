"""FQGA-single, trained on each patient twice (FQGA paper, section 14.6.1).

sct train --config=fqga_single_twice --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import fqga


def get_config() -> ConfigDict:
    config = fqga()
    config.train.schedule = "sem_twice"
    return config
