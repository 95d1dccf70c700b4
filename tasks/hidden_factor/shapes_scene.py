"""A ray-cast likeness of the 3D Shapes scene (Burgess and Kim), which needs no download.

The object stands at the origin of a square room, with y up, and the camera circles it. Lengths and
lights were fitted by eye to real images, so the pixels are similar to theirs but not the same.
"""

import colorsys
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor
from torch.nn import functional

FACTORS = {
    "floor_hue": 10,
    "wall_hue": 10,
    "object_hue": 10,
    "scale": 8,
    "shape": 4,
    "orientation": 15,
}
N_ITEMS = math.prod(FACTORS.values())
SIZE = 64
VERSION = 1  # part of every cache key: raise it when the pixels change

Images = UInt8[Tensor, "n 64 64 3"]
Vectors = Float[Tensor, "3 #rays"]
Scalars = Float[Tensor, " #rays"]

_ROOM, _WALL_HEIGHT = 8.0, 4.95  # from the centre to a wall, and from the floor to its top
_CAMERA_DISTANCE, _CAMERA_HEIGHT = 8.0, 2.45
_PITCH, _FIELD_OF_VIEW = math.radians(2), math.radians(45)
_OVERHEAD_LIGHT = (-0.25, 0.965, -0.08)  # casts the shadow
_SIDE_LIGHT = (-0.6, 0.45, 0.66)
_SKY, _WHITE = (153, 226, 249), (255, 255, 255)
_RAYS_A_SIDE = 2  # of a pixel. With one, neighbouring scales and angles can give the same edges.
_RENDERED_TOGETHER = 32  # so that the floats stay in the processor's cache


def render(items: Int[Tensor, " n"]) -> Images:
    """The images of these rows of 3D Shapes, which is in C order over `FACTORS`."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        masks, palettes = _masks(), _palettes()
        images = torch.empty(len(items), SIZE * SIZE, 3, dtype=torch.uint8)
        for start in range(0, len(items), _RENDERED_TOGETHER):
            part = slice(start, start + _RENDERED_TOGETHER)
            hues, geometry = items[part] // len(masks), items[part] % len(masks)
            # Sums of small whole numbers are exact, so an image does not depend on its batch.
            mixed = palettes[hues].mT @ masks.index_select(0, geometry).float()
            channels = mixed.div_(255).clamp_(max=255).int().byte()
            images[part] = torch.stack(channels.unbind(1), dim=-1)
    return images.view(-1, SIZE, SIZE, 3)


@cache
def _palettes() -> Float[Tensor, "hues layer 3"]:
    """The colours of the floor, the walls, the object, its highlight and the sky."""
    n_hues = FACTORS["floor_hue"]
    wheel = [
        [round(255 * channel) for channel in colorsys.hsv_to_rgb(hue / n_hues, 1, 1)]
        for hue in range(n_hues)
    ]
    palettes = [
        [floor, wall, body, _WHITE, _SKY] for floor in wheel for wall in wheel for body in wheel
    ]
    return torch.tensor(palettes, dtype=torch.float32)


@cache
def _masks() -> UInt8[Tensor, "geometry layer pixel"]:
    """How much of each colour of a palette a pixel takes, in 255ths."""
    scales = torch.linspace(0.75, 1.25, FACTORS["scale"], dtype=torch.float64).tolist()
    angles = torch.linspace(-30, 30, FACTORS["orientation"], dtype=torch.float64).tolist()
    masks = torch.empty(len(scales), len(_SHAPES), len(angles), 5, SIZE**2, dtype=torch.uint8)
    for orientation, angle in enumerate(angles):
        room = _view_room(math.radians(angle))
        for size, scale in enumerate(scales):
            for kind, shape in enumerate(_SHAPES):
                layers = _add_object(room, shape, scale).view(5, _RAYS_A_SIDE * SIZE, -1)
                pixels = functional.avg_pool2d(layers, _RAYS_A_SIDE).flatten(1)
                masks[size, kind, orientation] = (255 * pixels).round().clamp(0, 255)
    return masks.flatten(0, 2)


class _Room(NamedTuple):
    """The empty room from one angle."""

    camera: Vectors
    forward: Vectors
    rays: Vectors
    on_floor: Int[Tensor, " floor"]
    floor_points: Float[Tensor, "3 floor"]
    layers: Float[Tensor, "layer rays"]


def _view_room(angle: float) -> _Room:
    back, up = _vector(-math.sin(angle), 0, math.cos(angle)), _vector(0, 1, 0)
    right = _vector(math.cos(angle), 0, math.sin(angle))
    camera = _CAMERA_DISTANCE * back + _CAMERA_HEIGHT * up
    forward = -math.cos(_PITCH) * back - math.sin(_PITCH) * up
    down = torch.linalg.cross(forward, right, dim=0)
    side = _RAYS_A_SIDE * SIZE
    offsets = (2 * torch.arange(side, dtype=torch.float32) + 1) / side - 1
    row, column = torch.cartesian_prod(offsets, offsets).T * math.tan(_FIELD_OF_VIEW / 2)
    rays = forward + row * down + column * right
    rays = rays / _dot(rays, rays).sqrt()

    to_side, to_back = (_slab(camera[axis], rays[axis], -_ROOM, _ROOM)[1] for axis in (0, 2))
    height = camera[1] + torch.minimum(to_side, to_back) * rays[1]
    is_floor, is_sky = height < 0, height > _WALL_HEIGHT
    # A light on the camera dims the wall that is seen edge-on, which shows the corner.
    facing = torch.where(to_side < to_back, forward[0].abs(), forward[2].abs())
    wall = (0.33 + 0.72 * facing).clamp(max=1) * ~(is_floor | is_sky)

    on_floor = is_floor.nonzero()[:, 0]
    points = camera - camera[1] / rays[1, on_floor] * rays[:, on_floor]
    off_centre = points - _vector(-3, 0, 0)  # of the pool of light on the floor
    layers = torch.zeros(5, side**2, dtype=torch.float32)
    layers[0, on_floor] = (1.2 - 0.006 * _dot(off_centre, off_centre)).clamp(0.4, 1)
    layers[1], layers[4] = wall, is_sky
    return _Room(camera, forward, rays, on_floor, points, layers)


class _Shape(NamedTuple):
    """A solid that stands on the origin, at scale 1."""

    distance: Callable[[Vectors, Vectors], Scalars]  # along unit rays, and infinite for a miss
    normal: Callable[[Vectors], Vectors]  # of any length


def _add_object(room: _Room, shape: _Shape, scale: float) -> Float[Tensor, "layer rays"]:
    # Shrinking the world, instead of growing the object, leaves directions as they are.
    camera, overhead = room.camera / scale, _vector(*_OVERHEAD_LIGHT)
    overhead = overhead / overhead.norm()
    layers = room.layers.clone()
    in_shadow = shape.distance(room.floor_points / scale, overhead).isfinite()
    layers[0, room.on_floor[in_shadow]] = 0.33

    distance = shape.distance(camera, room.rays)
    hit = distance.isfinite().nonzero()[:, 0]
    normal = shape.normal(camera + distance[hit] * room.rays[:, hit])
    normal = normal / _dot(normal, normal).sqrt()
    front, top, side = (
        _dot(normal, light).clamp(min=0)
        for light in (-room.forward, overhead, _vector(*_SIDE_LIGHT))
    )
    brightness = 0.41 + 0.4 * front + 0.42 * top + 0.2 * side
    layers[:, hit] = 0
    layers[2, hit] = brightness.clamp(max=1)
    layers[3, hit] = (1.2 * (brightness - 0.94)).clamp(0, 0.14)
    return layers


def _cube_distance(origin: Vectors, rays: Vectors) -> Scalars:
    bounds = ((-1, 1), (0, 2), (-1, 1))
    return _entry(*(_slab(origin[axis], rays[axis], *bounds[axis]) for axis in range(3)))


def _cube_normal(points: Vectors) -> Vectors:
    outward = points - _vector(0, 1, 0)
    return outward * (outward.abs() == outward.abs().amax(0))


def _cylinder_distance(origin: Vectors, rays: Vectors) -> Scalars:
    return _entry(_round(origin[::2], rays[::2], 1), _slab(origin[1], rays[1], 0, 2))


def _cylinder_normal(points: Vectors) -> Vectors:
    return torch.where(points[1] > 2 - 1e-4, _vector(0, 1, 0), points * _vector(1, 0, 1))


def _capsule(radius: float, height: float) -> _Shape:
    """The points within `radius` of an upright segment, which for a sphere has no length."""
    low, high = radius, height - radius

    def distance(origin: Vectors, rays: Vectors) -> Scalars:
        tube = _entry(_round(origin[::2], rays[::2], radius), _slab(origin[1], rays[1], low, high))
        lower, upper = (
            _entry(_round(origin - _vector(0, centre, 0), rays, radius)) for centre in (low, high)
        )
        return tube.minimum(lower).minimum(upper)

    def normal(points: Vectors) -> Vectors:
        return points - _vector(0, 1, 0) * points[1].clamp(low, high)

    return _Shape(distance, normal)


_SHAPES = (
    _Shape(_cube_distance, _cube_normal),
    _Shape(_cylinder_distance, _cylinder_normal),
    _capsule(radius=1.2, height=2.4),
    _capsule(radius=0.9, height=3.9),
)


def _slab(origin: Scalars, rays: Scalars, low: float, high: float) -> tuple[Scalars, Scalars]:
    """Where rays enter and leave the space between two planes."""
    first, second = (low - origin) / rays, (high - origin) / rays
    return first.minimum(second), first.maximum(second)


def _round(
    origin: Float[Tensor, "axes rays"], rays: Float[Tensor, "axes rays"], radius: float
) -> tuple[Scalars, Scalars]:
    """Where rays enter and leave a ball or, on two axes, a tube. A miss leaves before it enters."""
    speed, along = _dot(rays, rays), _dot(origin, rays)
    discriminant = along**2 - speed * (_dot(origin, origin) - radius**2)
    half = discriminant.abs().sqrt().copysign(discriminant)
    return (-along - half) / speed, (-along + half) / speed


def _entry(*spans: tuple[Scalars, Scalars]) -> Scalars:
    """Where rays first lie within all the spans."""
    enter, leave = spans[0]
    for start, end in spans[1:]:
        enter, leave = enter.maximum(start), leave.minimum(end)
    return enter.where(enter <= leave, math.inf)


def _vector(x: float, y: float, z: float) -> Vectors:
    return torch.tensor([[x], [y], [z]], dtype=torch.float32)


def _dot(first: Float[Tensor, "axes rays"], second: Float[Tensor, "axes rays"]) -> Scalars:
    return (first * second).sum(0)
