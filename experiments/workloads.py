"""What the benchmark times: each network's step and inference, in sct and in its peers.

A set-up returns the function to time. That returns how many steps or slices it did, and a result
on which both sides must agree.
"""

import io
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sct import backend, ops, slicewise, stepping, supervised
from sct.config import load_config
from sct.data.slices import Slices
from sct.layout import lay_out
from sct.models.unet import CHANNELS
from sct.preprocessing.padding import Size, canvas_for
from sct.qc.cascade import CLASSES, Cascade, Stage
from sct.translation import directions
from sct.translation.lessons import muon
from sct.translation.regression import Regressor
from sct.translation.training import Recipe

Work = Callable[[], tuple[int, Any]]
GANS = {"fqga": "fqga_double", "cyclegan": "cyclegan_single"}
UNET, RATE = Regressor("cbct", 1.0, 4, 1, 1, False, False), 2e-4


@dataclass(frozen=True)
class Job:
    name: str  # fqga, cyclegan, unet or vgg
    size: Size
    count: int  # the steps or slices of one timing
    precision: str = "float32"

    @property
    def gan(self) -> Any:
        # Dropout that drops nothing costs the same, and lets both sides' losses agree.
        keys = {"train.precision": self.precision, "model.dropout": "1e-12"}
        config = load_config(GANS[self.name], keys)
        return Recipe.from_config(config.to_dict()).gan

    @property
    def network(self) -> Any:
        if self.name in GANS:
            return self.gan.architecture.build_generator()
        return UNET.network() if self.name == "unet" else Cascade(self.size, 1, ()).network(CLASSES)

    def images(self, count: int, extra_channels: int = 0) -> np.ndarray:
        canvas = canvas_for(self.size, {"unet": UNET.multiple, "vgg": 32}.get(self.name, 4))
        shape = count, *canvas, (CHANNELS if self.name == "unet" else 1) + extra_channels
        return np.random.default_rng(0).random(shape, np.float32)

    def params(self, network: Any = None) -> Any:
        rng = np.random.default_rng(0)

        def draw(x: Any) -> np.ndarray:
            deviation = 0.02 if self.name in GANS or x.ndim == 1 else (x.shape[-1] / x.size) ** 0.5
            mean = x.ndim == 1 and self.name in GANS
            return rng.standard_normal(x.shape, np.float32) * np.float32(deviation) + mean

        init = (network or self.network).init
        return jax.tree.map(draw, jax.eval_shape(lambda: init(jax.random.key(0), self.images(1))))[
            "params"
        ]

    def gan_params(self) -> dict[str, Any]:
        judge = self.gan.architecture.build_discriminator()
        return {"generator": self.params(), "discriminator": self.params(judge)}

    def lesson(self) -> tuple[Any, tuple[np.ndarray, ...]]:
        """The learner, and a batch of its config's size."""
        if self.name == "unet":
            return UNET, (self.images(8, 1),)
        return Stage(self.network, 4e-4, 4e-4), (self.images(4), np.arange(4))


def sct_inference(job: Job) -> Work:
    backend.configure()
    network, images = job.network, job.images(job.count)
    params = ops.in_precision(job.params(), job.precision)
    counts = _counts(job.count)

    def work() -> tuple[int, Any]:
        results = slicewise.apply(network, params, images[: next(counts)])
        return len(results), results[0]

    return work


def torch_inference(
    job: Job, lanes: int = 1, batch: int = 1, compiled: bool = False, cuda_graph: bool = False
) -> Work:
    """`lanes` threads share the cores, and each runs `batch` slices at once."""
    import torch
    import torch_networks as peer
    from torch_steps import autocast, capture_cuda_graph

    torch.set_num_threads(max(1, torch.get_num_threads() // lanes))
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # as in sct
    network, params = job.network, peer.params_to_torch(job.params(), False)

    def forward(x: Any) -> Any:
        with autocast(job.precision):
            return peer.apply(network, params, x)

    function = torch.compile(forward, options={"freezing": True}) if compiled else forward
    if cuda_graph:
        function = capture_cuda_graph(function)

    def run(images: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return function(peer.images_to_torch(images)).float().cpu().numpy()

    return _in_lanes(run, job, lanes, batch)


def onnx_inference(job: Job, lanes: int = 1) -> Work:
    import onnxruntime
    import torch
    import torch_networks as peer

    network, params = job.network, peer.params_to_torch(job.params(), False)
    module, model = torch.nn.Module(), io.BytesIO()
    module.forward = lambda x: peer.apply(network, params, x)
    example = peer.images_to_torch(job.images(1))
    torch.onnx.export(module, (example,), model, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = backend.cores() // lanes
    session = onnxruntime.InferenceSession(model.getvalue(), options)
    return _in_lanes(lambda x: session.run(None, {"x": x.transpose(0, 3, 1, 2)})[0], job, lanes, 1)


def _in_lanes(run: Callable[[np.ndarray], np.ndarray], job: Job, lanes: int, batch: int) -> Work:
    # The peers have no cost per call to spread, so a few batches tell enough.
    count = min(job.count, max(4 * batch, 2**19 // (job.size[0] * job.size[1])))
    batches = np.array_split(job.images(count := count + count % 2), -(-count // batch))
    mapper = map if lanes == 1 else ThreadPoolExecutor(lanes).map
    counts = _counts(len(batches))

    def work() -> tuple[int, Any]:
        results = np.concatenate(list(mapper(run, batches[: next(counts)])))
        return len(results), results[0]

    return work


def sct_step(job: Job) -> Work:
    backend.configure()
    if job.name in GANS:
        gan, layout, params = job.gan, lay_out(2, 1), job.gan_params()
        cbct, ct = job.images(2)
        first = directions.first_state(gan, ct.shape[:2], 0)

        def steps(state: Any, count: int) -> tuple[Any, Any]:
            slices = [Slices(cbct, ct, np.ones_like(ct))] * count
            state, losses = directions.train_steps(gan, layout, state, slices, RATE)
            return state, losses["generator"].sum(0)
    else:
        (learner, batch), params = job.lesson(), job.params()
        optimiser = muon(0.02) if job.name == "unet" else supervised.ADAM
        trainer = supervised.Trainer(learner, optimiser, job.precision)
        layout = lay_out(1, len(batch[0]))
        first = stepping.first_state(supervised.init_state, 1, 0, (trainer,))

        def example(step: int, member: int, place: int) -> Any:
            return batch[0][place] if len(batch) == 1 else tuple(x[place] for x in batch)

        def steps(state: Any, count: int) -> tuple[Any, Any]:
            rates = np.full(count, RATE)
            state, losses = stepping.run(
                supervised.train_step, trainer, layout, state, example, rates
            )
            return state, losses.get("fit", losses["loss"])[0]

    stacked = jax.tree.map(lambda x: np.broadcast_to(x, (layout.members, *x.shape)), params)
    state, counts = layout.place(jax.device_get(first)._replace(params=stacked)), _counts(job.count)

    def work() -> tuple[int, Any]:
        nonlocal state
        state, losses = steps(state, next(counts))
        return len(losses), losses[0]

    return work


def torch_step(job: Job, cuda_graph: bool = False) -> Work:
    import torch
    import torch_steps
    from torch_networks import DEVICE, images_to_torch

    if job.name in GANS:
        step = torch_steps.gan_step(job.gan, [job.gan_params()] * 2, RATE)
        batch: Any = np.split(job.images(2), 2)
    else:
        learner, batch = job.lesson()
        build = torch_steps.unet_step if job.name == "unet" else torch_steps.vgg_step
        step = build(learner, job.params(), RATE, job.precision)
    if cuda_graph:
        step = torch_steps.capture_cuda_graph(step)
    batch = [images_to_torch(x) if x.ndim > 1 else torch.tensor(x, device=DEVICE) for x in batch]
    # PyTorch has no cost per call to spread, so on a CPU a few steps tell enough.
    counts = _counts(job.count if DEVICE == "cuda" else -(-job.count // 4))

    def work() -> tuple[int, Any]:
        losses = torch.stack([step(*batch) for _ in range(next(counts))]).tolist()
        return len(losses), losses[0]

    return work


def _counts(count: int) -> Any:
    """The cold time is that to the first step or slice."""
    return itertools.chain([1], itertools.repeat(count))
