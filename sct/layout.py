"""Which device trains which network, on which part of a batch.

Every array of a state has a leading axis of members: a GAN's two directions, the cascade's four
regressors, or the networks of an ensemble. Devices divide the members among them first, since
that needs no exchange of gradients, and then each member's batch, as shards.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sct import hosts
from sct.errors import InputError

MEMBER, SHARD = "member", "shard"


@dataclass(frozen=True)
class Layout:
    members: int
    batch: int
    mesh: Mesh  # (groups of members, shards)

    @property
    def by_member(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names[0]))

    @property
    def by_example(self) -> NamedSharding:
        """For the leading axes (members, steps, batch)."""
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names[0], None, SHARD))

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def own(self) -> tuple[list[int], list[int]]:
        """The members, and the places in their batches, that this process works on."""
        shape = self.members, 1, self.batch
        parts = self.by_example.addressable_devices_indices_map(shape).values()
        members, places = (
            sorted({n for part in parts if part for n in range(shape[axis])[part[axis]]})
            for axis in (0, 2)
        )
        return members, places

    def place(self, state: Any) -> Any:
        """Copies a state from the host to the devices."""

        def copy(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(x.shape, self.by_member, lambda at: np.array(x[at]))

        return jax.tree.map(copy, state)

    def fetch(self, state: Any) -> Any:
        """Copies a state to the host of every process."""
        if hosts.count() > 1:
            state = hosts.replicated(state, self.mesh)
        # On a CPU the arrays may be views of buffers that the next step overwrites.
        return jax.tree.map(lambda x: x if x.flags.owndata else x.copy(), jax.device_get(state))

    def spread(self, function: Callable[..., Any], *shardings: NamedSharding) -> Callable[..., Any]:
        """Maps a function of one member and one shard over all. It can name both axes."""
        axes = [None if sharding == self.everywhere else 0 for sharding in shardings]

        def alone(*args: Any) -> Any:
            own = (
                arg if axis is None else jax.tree.map(lambda x: x[0], arg)
                for arg, axis in zip(args, axes, strict=True)
            )
            return jax.tree.map(lambda x: x[None], function(*own))

        return jax.shard_map(
            alone if MEMBER in self.mesh.axis_names else jax.vmap(function, axes, axis_name=MEMBER),
            mesh=self.mesh,
            in_specs=tuple(sharding.spec for sharding in shardings),
            out_specs=self.by_member.spec,
            check_vma=False,
        )


@functools.cache
def lay_out(members: int, batch: int, devices_per_process: int | None = None) -> Layout:
    """On as many devices as can take equal parts, and on every process."""
    processes, most = jax.process_count(), devices_per_process or jax.local_device_count()
    choices = [
        (count, groups)
        for count in range(1, most + 1)
        for groups in range(1, members + 1)
        if members % groups == count * processes % groups == 0
        and batch % (count * processes // groups) == 0
        and (count % groups == 0 or groups % count == 0)  # a process's part is a rectangle
    ]
    if not choices:
        raise InputError(f"train.batch={batch} cannot be shared out over {processes} processes")
    count, groups = max(choices)
    devices = np.array([jax.local_devices(process)[:count] for process in range(processes)])
    names = MEMBER if groups == members else "group", SHARD
    return Layout(members, batch, Mesh(devices.reshape(-1, groups).T, names))
