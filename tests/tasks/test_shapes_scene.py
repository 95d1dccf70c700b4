import colorsys
import math

import numpy as np
import pytest
import torch

from factorlens_tasks.hidden_factor.shapes_scene import FACTORS, VERSION, render

CUBE, CYLINDER, SPHERE, CAPSULE = range(4)
FOCAL_LENGTH = 32 / math.tan(math.radians(22.5))  # in pixels


def picture(floor=0, wall=0, body=5, scale=7, shape=SPHERE, orientation=7):
    item = np.ravel_multi_index(
        (floor, wall, body, scale, shape, orientation), (10,) * 3 + (8, 4, 15)
    )
    return render(torch.tensor([item]))[0].numpy().astype(int)


def silhouette(**factors):
    """The pixels that are mostly the cyan object, in a red room."""
    cyan, red = picture(**factors), picture(body=0, **factors)
    return cyan[..., 1] - red[..., 1] > 80


def test_the_factors_are_those_of_the_real_file():
    assert list(FACTORS.items()) == [
        ("floor_hue", 10),
        ("wall_hue", 10),
        ("object_hue", 10),
        ("scale", 8),
        ("shape", 4),
        ("orientation", 15),
    ]


@pytest.mark.parametrize("index", range(10))
def test_each_hue_colours_its_own_surface(index):
    hues = [(index + offset) % 10 for offset in (0, 3, 7)]
    image = picture(*hues)
    for hue, place in zip(hues, [(60, 5), (25, 5), (42, 32)], strict=True):
        found, saturation, _ = colorsys.rgb_to_hsv(*image[place] / 255)
        assert found == pytest.approx(hue / 10, abs=0.005)
        assert saturation > 0.95
    assert image[2, 2].tolist() == [153, 226, 249]


@pytest.mark.parametrize("scale", range(8))
def test_a_sphere_is_a_disc_of_the_size_that_perspective_gives(scale):
    radius = 1.2 * np.linspace(0.75, 1.25, 8)[scale]
    expected = FOCAL_LENGTH * math.tan(math.asin(radius / math.hypot(8, 2.45 - radius)))
    for orientation in (0, 7, 14):
        rows, columns = silhouette(scale=scale, orientation=orientation).nonzero()
        assert len(rows) == pytest.approx(math.pi * expected**2, rel=0.06)
        assert columns.mean() == pytest.approx(31.5, abs=0.2)
        assert np.hypot(rows - rows.mean(), columns - 31.5).max() < expected + 0.6


def test_the_shapes_come_in_the_real_order():
    fill, tallness, growth = {}, {}, {}
    for shape in range(4):
        rows, columns = silhouette(shape=shape).nonzero()
        height, width = np.ptp(rows) + 1, np.ptp(columns) + 1
        fill[shape], tallness[shape] = len(rows) / (height * width), height / width
        growth[shape] = silhouette(shape=shape, orientation=0).sum() / len(rows)
    assert fill[CUBE] > 0.95
    assert growth[CUBE] > 1.08  # only a cube looks wider from the side
    assert fill[CYLINDER] > 0.9
    assert growth[CYLINDER] == pytest.approx(1, abs=0.02)
    assert fill[SPHERE] == pytest.approx(math.pi / 4, abs=0.05)
    assert tallness[CAPSULE] > 1.9


@pytest.mark.parametrize(("orientation", "side"), [(0, -1), (14, 1)])
def test_a_corner_of_the_room_is_where_perspective_puts_it(orientation, side):
    wall = picture(scale=0, orientation=orientation)[23, :, 0]
    reach, angle = 8 * math.sqrt(2), math.radians(45 - 30)
    offset = FOCAL_LENGTH * reach * math.sin(angle) / (8 + reach * math.cos(angle))
    assert np.abs(np.diff(wall)).argmax() + 1 == pytest.approx(32 + side * offset, abs=1)


def test_the_object_is_shaded_and_casts_a_shadow_to_the_right():
    image = picture()
    assert image[28, 32, 1] > image[49, 32, 1] + 50
    assert image[55, 44, 0] < 100 < 240 < image[55, 15, 0]


@pytest.mark.parametrize("hues", [0, 123])
def test_no_two_geometries_look_alike_even_in_one_colour(hues):
    images = render(480 * hues + torch.arange(480))
    assert len({image.numpy().tobytes() for image in images}) == 480


def test_the_pixels_do_not_change_without_the_version_that_keys_the_cache():
    brightness = render(torch.arange(480) * 961).double().mean().item()
    assert (VERSION, brightness) == (1, pytest.approx(141.9307, abs=0.002))


def test_an_image_does_not_depend_on_its_batch_or_on_autocast():
    items = torch.arange(70) * 6857
    alone = torch.cat([render(item[None]) for item in items])
    with torch.autocast("cpu"):
        assert torch.equal(render(items), alone)
    assert alone.dtype == torch.uint8
    assert render(items[:0]).shape == (0, 64, 64, 3)
