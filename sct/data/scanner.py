"""A cone-beam scanner's physics: projection, what spoils it, and filtered back-projection.

Each slice is a fan beam onto a flat detector. Lengths are in pixels, and attenuation is
relative to water's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


class Scanner(NamedTuple):
    """The defaults make a perfect scanner, but for the blur of its interpolations."""

    water: float  # its attenuation per pixel
    distance: float  # from the source to the axis
    views: int
    axis: tuple[float, float] = (0.0, 0.0)  # from the middle of the image
    field: float = 1e6  # the radius of what the detector sees
    taper: float = 1.0  # over how far a cut projection is continued
    hardening: float = 0.0  # two energies are attenuated by this share more and less
    scatter: float = 0.0  # its strength, less what the scanner corrects
    scatter_reach: float = 1.0
    photons: float = 1e30  # per detector pixel, in air
    rings: float = 0.0  # the deviation of the detector's gains
    blur: float = 1.0  # the share of the reconstruction's blur and streaks that remains


@jax.jit
def scan(image: Array, moving: Array, scanner: Scanner, key: Array) -> Array:
    """Scans and reconstructs (N, N, slices). `moving` comes and goes while the gantry turns."""
    size, slices, reach = len(image), image.shape[-1], len(image) * 7 // 8
    pixels = jnp.arange(size) - (size - 1) / 2 - jnp.asarray(scanner.axis)[:, None]
    detector = jnp.arange(2 * reach) - (reach - 0.5)
    gain_key, phase_key, noise_key = jax.random.split(key, 3)
    # A detector's columns differ more than its rows.
    gains = jax.random.normal(gain_key, (len(detector), slices + 1))
    gains = jnp.exp(scanner.rings * (gains[:, :1] + gains[:, 1:] / 2))
    first, phase = jax.random.uniform(phase_key, (2,), maxval=2 * jnp.pi)
    ramp = _ramp(len(detector)) * (scanner.distance / jnp.hypot(scanner.distance, detector))

    def add_view(view: Array, total: Array) -> Array:
        angle = first + 2 * jnp.pi * view / scanner.views
        now = image + jnp.sin(2 * angle + phase) * moving
        ideal = project(now, pixels, detector, angle, scanner.distance)
        noise = jax.random.normal(jax.random.fold_in(noise_key, view), ideal.shape)
        seen = _continued(_measured(ideal, detector, gains, noise, scanner), detector, scanner)
        filtered = ramp @ (seen - (1 - scanner.blur) * ideal)
        return total + _back_project(filtered, pixels, detector, angle, scanner.distance)

    total = lax.fori_loop(0, scanner.views, add_view, jnp.zeros_like(image))
    return total * jnp.pi / scanner.views + (1 - scanner.blur) * image


def project(
    image: Array, pixels: Array, detector: Array, angle: ArrayLike, distance: ArrayLike
) -> Array:
    """Line integrals (detector, slices), by Joseph's method: one sample in each row or column."""
    across, beam = _directions(angle)
    source, rays = -beam * distance, distance * beam[:, None] + detector * across[:, None]
    steep = jnp.abs(beam[0]) >= jnp.abs(beam[1])
    along, other = 1 - steep.astype(int), steep.astype(int)
    slope = rays[other] / rays[along]
    places = source[other] + (pixels[along] - source[along])[:, None] * slope - pixels[other, 0]
    lines = lax.select(steep, image, image.swapaxes(0, 1))
    total, _ = lax.scan(
        lambda total, line: (total + _interpolate(*line), None),
        jnp.zeros((len(detector), image.shape[-1])),
        (lines, places),
    )
    return total * jnp.hypot(1, slope)[:, None]


def _measured(ideal: Array, detector: Array, gains: Array, noise: Array, scanner: Scanner) -> Array:
    path = scanner.water * ideal
    primary = jnp.exp(-path) * jnp.cosh(scanner.hardening * path)
    # Scatter arises where a beam meets matter and gets out again, and spreads far.
    spread = jnp.exp(-jnp.abs(detector[:, None] - detector) / scanner.scatter_reach)
    scatter = spread @ (path * primary) / (2 * scanner.scatter_reach)
    arriving = primary + scanner.scatter * scatter
    counted = arriving + noise * jnp.sqrt(arriving / scanner.photons)
    return -jnp.log(gains * jnp.maximum(counted, arriving / 4)) / scanner.water


def _continued(seen: Array, detector: Array, scanner: Scanner) -> Array:
    """Beyond the detector's edge, a scanner lets the last value that it saw fade out."""
    edge = jnp.clip(detector, -scanner.field, scanner.field)
    fading = jnp.clip(1 - jnp.abs(detector - edge) / scanner.taper, 0, 1)
    return _interpolate(seen, edge - detector[0]) * jnp.sqrt(fading)[:, None]


def _back_project(
    filtered: Array, pixels: Array, detector: Array, angle: ArrayLike, distance: ArrayLike
) -> Array:
    sideways, depth = (d[0] * pixels[0, :, None] + d[1] * pixels[1] for d in _directions(angle))
    zoom = distance / (distance + depth)
    return _interpolate(filtered, sideways * zoom - detector[0]) * zoom[..., None] ** 2


def _directions(angle: ArrayLike) -> tuple[Array, Array]:
    """Along the detector, and along the beam."""
    return jnp.array([jnp.cos(angle), jnp.sin(angle)]), jnp.array([-jnp.sin(angle), jnp.cos(angle)])


def _ramp(size: int) -> Array:
    """Ram and Lak's filter as a matrix."""
    lag = jnp.arange(size)[:, None] - jnp.arange(size)
    return jnp.where(lag == 0, 0.25, -(lag % 2) / jnp.square(jnp.pi * jnp.where(lag, lag, 1)))


def _interpolate(rows: Array, places: Array) -> Array:
    """Linearly along the first axis, whose ends repeat."""
    places = jnp.clip(places, 0, len(rows) - 1.001)
    below = places.astype(int)
    # Left to fuse these steps, XLA repeats each for every slice, and is ten times slower.
    rows, below, share = lax.optimization_barrier((rows, below, places - below))
    low, high = (
        each.at[below].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for each in (rows, rows[1:])
    )
    return low + share[..., None] * (high - low)
