"""The quality-control paper's cascade, for sCTs from both CBCT and MR (section 2.6).

sct train --config=qc_mixed --config.data.root=DIR --config.data.second_root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cascade


def get_config() -> ConfigDict:
    return cascade()
