"""An error for every voxel, which the quality-control paper leaves as future work.

sct train --config=qc_map --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import error_map


def get_config() -> ConfigDict:
    return error_map()
