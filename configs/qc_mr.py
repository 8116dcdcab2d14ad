"""The quality-control paper's cascade, for sCTs from MR (section 2.6).

sct train --config=qc_mr --config.data.root=DIR
"""

from ml_collections import ConfigDict

from sct.config import cascade


def get_config() -> ConfigDict:
    config = cascade()
    config.data.description = "sCTs from MR"
    return config
