"""The same training steps in PyTorch, for the benchmark. Each returns the loss that it lowers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as f
from torch_networks import DEVICE, Tree, apply, leaves, params_to_torch

from sct.models.unet import SLICES
from sct.qc.cascade import Stage
from sct.translation.gan import Gan
from sct.translation.regression import Regressor

Step = Callable[..., Tensor]


def autocast(precision: str) -> Any:
    # CUDA graph capture does not support the cache of cast weights.
    enabled = precision == "bfloat16"
    return torch.autocast(DEVICE, torch.bfloat16, enabled=enabled, cache_enabled=False)


def capture_cuda_graph(function: Step) -> Step:
    """Run `function` eagerly on the first call for each input shape, and as a CUDA graph after."""
    graphs: dict[tuple, Any] = {}

    def replay_graph(*inputs: Tensor) -> Tensor:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in graphs:
            graphs[shapes] = None
            # PyTorch requires the warm-up call to run on a side stream.
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                output = function(*inputs)
            torch.cuda.synchronize()
            return output
        if graphs[shapes] is None:
            graph = torch.cuda.CUDAGraph()
            buffers = [x.clone() for x in inputs]
            with torch.cuda.graph(graph):
                graphs[shapes] = graph, buffers, function(*buffers)
        graph, buffers, output = graphs[shapes]
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return output.clone()

    return replay_graph


def gan_step(gan: Gan, sides: list[Tree], rate: float) -> Step:
    """`sides` holds CT's parameters, then CBCT's. The pool of old images is left out."""
    sides, weigh = [params_to_torch(side, True) for side in sides], gan.objective
    weights = {part: [x for side in sides for x in leaves(side[part])] for part in sides[0]}
    everything = [x for part in weights.values() for x in part]
    adam = torch.optim.Adam(everything, rate, gan.betas, fused=True, capturable=DEVICE == "cuda")
    generator, judge = gan.architecture.build_generator(), gan.architecture.build_discriminator()

    def translate(side: int, x: Tensor) -> Tensor:
        return apply(generator, sides[side]["generator"], x)

    def miss(side: int, x: Tensor, label: float) -> Tensor:
        return (apply(judge, sides[side]["discriminator"], x, True) - label).square().mean()

    def step(cbct: Tensor, ct: Tensor) -> Tensor:
        sources, targets, fooling, judging = (cbct, ct), (ct, cbct), [], []
        adam.zero_grad()
        for weight in weights["discriminator"]:
            weight.requires_grad_(False)
        with autocast(gan.precision):
            fakes = [translate(side, sources[side]) for side in (0, 1)]
            for side, target in enumerate(targets):
                fooling.append(weigh.adversarial * miss(side, fakes[side], 1))
                fooling.append(weigh.cycle * f.l1_loss(translate(side, fakes[1 - side]), target))
                fooling.append(weigh.paired * f.l1_loss(fakes[side], target))
                if weigh.identity:
                    fooling.append(weigh.identity * f.l1_loss(translate(side, target), target))
        (loss := sum(fooling)).backward()
        for weight in weights["discriminator"]:
            weight.requires_grad_(True)
        with autocast(gan.precision):
            for side, target in enumerate(targets):
                judging.append(miss(side, target, 1) + miss(side, fakes[side].detach(), 0))
        (sum(judging) / 2).backward()
        adam.step()
        return loss.detach()

    return step


def unet_step(method: Regressor, params: Tree, rate: float, precision: str) -> Step:
    """Muon is written out, since PyTorch's takes no convolutions."""
    params = params_to_torch(params, True)
    matrices = {x: torch.zeros_like(x) for x in leaves(params) if x.ndim == 4 and len(x) > 8}
    others = [x for x in leaves(params) if x not in matrices]
    adam = torch.optim.Adam(others, rate, (0.9, 0.99), fused=True, capturable=DEVICE == "cuda")

    def step(batch: Tensor) -> Tensor:
        with autocast(precision):
            error = apply(method.network(), params, batch[:, :-1]) - batch[:, -1:]
        (loss := 1000 * (error.abs() * batch[:, SLICES, None]).mean()).backward()
        adam.step()
        with torch.no_grad():
            for weight, moment in matrices.items():
                x = weight.grad.lerp(moment.lerp_(weight.grad, 0.1), 0.9).flatten(1)
                x = f.normalize(x, dim=(0, 1))
                for _ in range(5):
                    gram = x @ x.T
                    x = torch.addmm(x, -4.775 * gram + 2.0315 * gram @ gram, x, beta=3.4445)
                size = 0.2 * max(x.shape) ** 0.5
                weight.mul_(1 - 0.02 * rate).sub_(x.reshape(weight.shape), alpha=rate * size)
        for weight in leaves(params):
            weight.grad = None
        return loss.detach()

    return step


def vgg_step(stage: Stage, params: Tree, rate: float, precision: str) -> Step:
    params = params_to_torch(params, True)
    kernels = [layer["kernel"] for layer in params.values()]
    count = sum(x.numel() for x in kernels)
    # The cheapest form of the two penalties: as decay, and as a term of the gradient.
    options = {"weight_decay": 2 * stage.l2 / count, "capturable": DEVICE == "cuda"}
    adam = torch.optim.Adam(leaves(params), rate, (0.9, 0.99), fused=True, **options)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        adam.zero_grad()
        with autocast(precision):
            loss = f.cross_entropy(apply(stage.network, params, images, True), labels)
        loss.backward()
        for kernel in kernels:
            kernel.grad.add_(kernel.detach().sign(), alpha=stage.l1 / count)
        torch.nn.utils.clip_grad_norm_(leaves(params), 1.0)
        adam.step()
        return loss.detach()

    return step
