"""How fast bytes can reach a chip from the others in its slice."""

import numpy as np
from jax.sharding import Mesh

from easydel_like.runtime.chips import Chip

CUBE = 4  # a three-dimensional slice wraps around only if it is made of whole cubes of this side
FULL_SIDE = 16  # an axis of a two-dimensional one wraps around only at this length


def links_of_a_corner(sides: tuple[int, ...], *, is_cubic: bool) -> int:
    """Counts the links into the worst-connected chip of a slice with these sides."""
    is_whole_cubes = all(side % CUBE == 0 for side in sides)
    wraps = [is_whole_cubes if is_cubic else side == FULL_SIDE for side in sides]
    return sum(2 if wrap else 1 for side, wrap in zip(sides, wraps, strict=True) if side > 1)


def network_bandwidth(mesh: Mesh, chip: Chip) -> float:
    """Returns the bytes that one device can receive in a second, with every link busy."""
    coordinates = np.array([device.coords for device in mesh.devices.flat])
    sides = tuple(np.ptp(coordinates, axis=0) + 1)
    return max(links_of_a_corner(sides, is_cubic=chip.is_cubic), 1) * chip.link_bandwidth
