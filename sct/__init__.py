"""Synthetic CT from cone-beam CT or MR. Research software, not a medical device."""

import importlib
from typing import Any

# Imported on first use, so that a command pays only for the libraries that it needs.
_HOMES = {
    "InputError": "sct.errors",
    "Limits": "sct.qc.assessment",
    "Volume": "sct.volume",
    "assess": "sct.qc.inference",
    "evaluate": "sct.metrics",
    "load": "sct.io.images",
    "load_estimator": "sct.qc.estimator",
    "load_mask": "sct.io.images",
    "load_model": "sct.translation.model",
    "save": "sct.io.images",
    "translate": "sct.translation.inference",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sct' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
