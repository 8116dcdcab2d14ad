"""The same networks in PyTorch, as written in the papers, for the benchmark.

Each is a function of Flax's parameter tree, so that both sides start from the same weights.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as f

from sct.models import cyclegan, fqga, unet, vgg

Tree = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# As sct does, a GPU trains in TensorFloat-32 and times its convolutions to pick the best.
torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True


def images_to_torch(images: Any) -> Tensor:
    """(N, H, W, C) to PyTorch's axis order, still channels-last in memory."""
    return torch.from_numpy(np.asarray(images, np.float32)).to(DEVICE).permute(0, 3, 1, 2)


def params_to_torch(tree: Any, learn: bool, layer: str = "") -> Any:
    if isinstance(tree, dict):
        return {
            name: params_to_torch(value, learn, name if isinstance(value, dict) else layer)
            for name, value in tree.items()
        }
    value = torch.tensor(np.asarray(tree), dtype=torch.float32, device=DEVICE)
    if value.ndim == 4:
        transposed = layer.startswith("UpConv")
        value = value.flip(0, 1).permute(2, 3, 0, 1) if transposed else value.permute(3, 2, 0, 1)
        value = value.contiguous(memory_format=torch.channels_last)
    return (value.T.contiguous() if value.ndim == 2 else value).requires_grad_(learn)


def leaves(tree: Any) -> list[Tensor]:
    return [x for v in tree.values() for x in leaves(v)] if isinstance(tree, dict) else [tree]


def apply(network: Any, p: Tree, x: Tensor, training: bool = False) -> Tensor:
    """What the Flax module `network` computes."""
    match network:
        case fqga.Generator():
            return fqga_generator(network.blocks, p, x)
        case fqga.Discriminator():
            return fqga_discriminator(network.dropout * training, p, x)
        case cyclegan.Generator():
            return cyclegan_generator(network.blocks, p, x)
        case cyclegan.PatchGan():
            return patchgan(p, x)
        case unet.UNet():
            return u_net(network, p, x)
    return vgg16(network.grid, p, x, training)


def conv(p: Tree, x: Tensor, stride: int = 1, padding: int | None = None) -> Tensor:
    """By default with JAX's "SAME" padding."""
    if padding is not None:
        return f.conv2d(x, p["kernel"], p.get("bias"), stride, padding)
    size = p["kernel"].shape[-1]
    high, wide = ((-(-n // stride) - 1) * stride + size - n for n in x.shape[2:])
    if high % 2 or wide % 2:
        x = f.pad(x, (0, wide % 2, 0, high % 2))
    return f.conv2d(x, p["kernel"], p.get("bias"), stride, (high // 2, wide // 2))


def reflected(p: Tree, x: Tensor) -> Tensor:
    return conv(p, f.pad(x, [p["kernel"].shape[-1] // 2] * 4, "reflect"), padding=0)


def norm(p: Tree, x: Tensor) -> Tensor:
    if len(x) > 1 or torch.onnx.is_in_onnx_export():
        return f.instance_norm(x, weight=p["scale"], bias=p["bias"])
    # At batch 1 this is instance norm too, and unlike `instance_norm` it stays channels-last.
    return f.batch_norm(x, None, None, p["scale"], p["bias"], training=True)


def leaky(p: Tree, x: Tensor) -> Tensor:
    return f.leaky_relu(norm(p, x), 0.2, inplace=True)


def fqga_generator(blocks: int, p: Tree, x: Tensor) -> Tensor:
    for i, stride in enumerate((1, 1, 2, 1, 2, 1)):
        x = leaky(p[f"Norm_{i}"], conv(p[f"Conv_{i}"], x, stride))
    for i in range(blocks):
        q = p[f"FqgaLayer_{i}"]
        y = norm(q["Norm_1"], conv(q["Conv_1"], leaky(q["Norm_0"], conv(q["Conv_0"], x))))
        x = x + conv(q["Conv_2"], torch.cat([x, y], 1))
    for i in range(2):
        x = f.conv_transpose2d(x, p[f"UpConv_{i}"]["kernel"], stride=2, padding=1)
        x = leaky(p[f"Norm_{6 + i}"], x)
    return torch.tanh(conv(p["Conv_6"], x))


GAUSSIAN = torch.tensor(fqga.GAUSSIAN, dtype=torch.float32, device=DEVICE).permute(3, 2, 0, 1)


def fqga_discriminator(dropout: float, p: Tree, x: Tensor) -> Tensor:
    def branch(q: Tree, other: Tensor) -> Tensor:
        names = sorted(q, key=lambda name: (name != "HighLevelConv_0", name))
        convs = [q[name] for name in names if "Conv" in name]
        y = torch.cat([x, other], 1).contiguous(memory_format=torch.channels_last)
        for i in range(0, 8, 2):
            a = f.dropout(leaky(q[f"Norm_{i}"], conv(convs[i], y, 2)), dropout)
            y = a + leaky(q[f"Norm_{i + 1}"], conv(convs[i + 1], a))
        return y

    blurred = f.conv2d(x, GAUSSIAN, padding=1)
    features = conv({"kernel": p["Branch_1"]["HighLevelConv_0"]["wide"]}, x)
    return conv(p["Conv_0"], branch(p["Branch_0"], blurred) + branch(p["Branch_1"], features))


def cyclegan_generator(blocks: int, p: Tree, x: Tensor) -> Tensor:
    x = norm(p["Norm_0"], reflected(p["Conv_0"], x)).relu_()
    for i in (1, 2):
        x = norm(p[f"Norm_{i}"], conv(p[f"Conv_{i}"], x, 2, 1)).relu_()
    for i in range(blocks):
        q = p[f"ResidualBlock_{i}"]
        y = norm(q["Norm_0"], reflected(q["Conv_0"], x)).relu_()
        x = x + norm(q["Norm_1"], reflected(q["Conv_1"], y))
    for i in range(2):
        x = f.conv_transpose2d(x, p[f"UpConv_{i}"]["kernel"], stride=2)[..., :-1, :-1]
        x = norm(p[f"Norm_{3 + i}"], x.contiguous(memory_format=torch.channels_last)).relu_()
    return torch.tanh(reflected(p["Conv_3"], x))


def patchgan(p: Tree, x: Tensor) -> Tensor:
    x = f.leaky_relu(conv(p["Conv_0"], x, 2, 1), 0.2, inplace=True)
    for i, stride in enumerate((2, 2, 1)):
        x = leaky(p[f"Norm_{i}"], conv(p[f"Conv_{i + 1}"], x, stride, 1))
    return conv(p["Conv_4"], x, 1, 1)


def u_net(network: unet.UNet, p: Tree, x: Tensor) -> Tensor:
    """For a CBCT, with one pixel to a square."""
    layers = (p[f"Conv_{i}"] for i in range(len(p)))

    def stage(x: Tensor) -> Tensor:
        for _ in range(network.blocks):
            outer, inner = next(layers), next(layers)  # Flax names them in this order
            x = x + conv(outer, f.silu(conv(inner, x)))
        return x

    slices, image = x[:, :5], x[:, 2:3]
    mask, near, far, shading, far_shading, level = x[:, 5:].split(1, 1)
    features = (
        *(3 * (image - 1), 4 * (slices[:, :2] - image), 4 * (slices[:, 3:] - image)),
        *(torch.tanh(8 * (slices[:, 1:-1] - shading)), torch.tanh(8 * (image - far_shading))),
        *(mask, 3 * near - 2, 4 * far - 2, 8 * (shading - 1), 8 * (far_shading - 1), 4 * level),
        f.relu(3 * (image - shading)),
    )
    x = (torch.cat(features, 1) * mask).contiguous(memory_format=torch.channels_last)
    x, skips = conv(next(layers), x), []
    for _ in range(1, network.levels):
        skips.append(x := stage(x))
        x = conv(next(layers), x, 2) / 2
    x = stage(x)
    for skip in reversed(skips):
        x = stage(skip + f.interpolate(conv(next(layers), x) / 2, scale_factor=2))
    gain, offset = conv(next(layers), x).split(1, 1)
    return image + (gain * (image - 1) + offset) / 4


def vgg16(grid: tuple[int, int], p: Tree, x: Tensor, training: bool) -> Tensor:
    layers = (p[f"Conv_{i}"] for i in range(len(p)))
    for stage in vgg.STAGES:
        for _ in stage:
            x = conv(next(layers), x).relu_()
        x = f.max_pool2d(x, 2)
    x = f.interpolate(x, grid, mode="bilinear", antialias=True).permute(0, 2, 3, 1).flatten(1)
    for i in range(3):
        x = f.linear(x, p[f"Dense_{i}"]["kernel"], p[f"Dense_{i}"]["bias"])
        x = f.dropout(x.relu(), 0.5, training) if i < 2 else x
    return x
