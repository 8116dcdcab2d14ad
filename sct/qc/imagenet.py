"""Starting the cascade from ImageNet weights."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from sct.errors import InputError
from sct.models.vgg import Vgg16, from_imagenet
from sct.trees import Params

REPOSITORY = "timm/vgg16.tv_in1k"


def imagenet_start(source: str, network: Vgg16) -> Callable[[Params], Params]:
    """`source` is "imagenet", or a safetensors file of that model. Nothing is read until needed."""

    def start(stacked: Params) -> Params:
        def fill(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            if new.shape != old.shape[1:]:
                raise InputError(
                    f"{source}: does not fit a VGG-16 with model.width={network.width}"
                )
            return np.broadcast_to(new, old.shape)

        layers = from_imagenet(_tensors(source), network.grid)
        return stacked | {
            name: jax.tree.map(fill, stacked[name], new) for name, new in layers.items()
        }

    return start


def _tensors(source: str) -> dict[str, np.ndarray]:
    try:
        import huggingface_hub
        import safetensors.numpy
    except ImportError as error:
        advice = 'in the folder of sct, pip install ".[imagenet]"'
        raise InputError(f"model.pretrained needs the extra imagenet: {advice}") from error
    try:
        hub = source == "imagenet"
        file = huggingface_hub.hf_hub_download(REPOSITORY, "model.safetensors") if hub else source
        tensors = safetensors.numpy.load_file(Path(file).expanduser())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{source}: could not be read for model.pretrained ({error})") from error
    if "pre_logits.fc2.weight" not in tensors:
        raise InputError(f"{source}: is not in the layout of {REPOSITORY}")
    return tensors
