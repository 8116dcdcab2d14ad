"""CycleGAN-Gen-20 (FQGA paper, section 8.1): FQGA's generator, 20 shuffled epochs.

sct train --config=cyclegan_gen_20 --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cyclegan


def get_config() -> ConfigDict:
    config = cyclegan()
    config.model.update(generator="fqga", blocks=1)
    config.train.epochs = 20
    return config
