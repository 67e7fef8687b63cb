"""The shortcuts of `--sun surfaces` and `--modulation places`, against loops and closed forms."""

import itertools
import math

import pytest
import torch

from common.errors import InputError
from models.gvs.architecture import Architecture
from models.gvs.layers import one_hot
from models.gvs.palette_generator import PaletteEncoder
from models.gvs.places import BLUR, PLACE_CHANNELS, WAVES, encode_places
from models.gvs.renderer import View, blend_weights, source_inverse_depth
from models.gvs.surfaces import carried_upwards, mpi_of_surfaces, with_extents
from models.gvs.warps import Shift


def test_each_pixel_knows_the_ends_of_its_run_and_the_class_under_it():
    labels = torch.randint(3, (1, 7, 9), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    labels[0, 2, 3:6] = 255
    found = with_extents(labels, 3)[0]

    def last_alike(row, column, down, right):
        own = labels[0, row, column]
        while 0 <= row + down < 7 and 0 <= column + right < 9 and labels[0, row + down, column + right] == own:
            row, column = row + down, column + right
        return row if down else column

    for row, column in itertools.product(range(7), range(9)):
        bottom, top, right, left = (last_alike(row, column, *way) for way in ((1, 0), (-1, 0), (0, 1), (0, -1)))
        classes = [labels[0, at, column] == label for at in (row, min(bottom + 1, 6)) for label in range(3)]
        ends = [2 * end - 1 for end in ((bottom + 1) / 7, top / 7, (right + 1) / 9, left / 9)]
        torch.testing.assert_close(found[:, row, column], torch.tensor([*map(float, classes), *ends]))


@pytest.mark.parametrize("height", [1, 8, 13])
def test_carrying_upwards_is_the_loop_over_the_rows(height):
    own, carry = torch.rand(2, 2, height, 3, generator=torch.Generator().manual_seed(0))
    expected = own.clone()
    for row in reversed(range(height - 1)):
        expected[:, row] = own[:, row].lerp(expected[:, row + 1], carry[:, row])
    torch.testing.assert_close(carried_upwards(own, carry), expected)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_the_planes_give_back_the_depth_and_the_input_map(layers):
    torch.manual_seed(0)
    depths = 0.3 + 0.7 * torch.rand(2, layers, 5, 6)
    depths[:, 1:] *= 0.05  # so the hidden layers are far behind
    chances = torch.rand(2, layers, 4, 5, 6).softmax(2)
    mpi = mpi_of_surfaces(chances, depths, torch.randn(2, layers - 1, 5, 6), planes=11)
    rho = torch.linspace(1, 0, 11)
    torch.testing.assert_close(source_inverse_depth(mpi, rho), depths[:, 0], rtol=0, atol=2e-4)
    assert (blend_weights(mpi.alpha) > 1e-6).sum(1).max() == 2

    unmoved = View(mpi, Shift(torch.full((2, 4), 0.5), torch.zeros(2, 3), rho, (5, 6)))
    torch.testing.assert_close(unmoved.of(chances), chances[:, 0])


def test_a_thin_pole_moves_as_one_piece_and_uncovers_the_hidden_layer():
    front = torch.zeros(1, 4, 32, dtype=torch.uint8)
    front[..., 10:12] = 1
    layers = torch.stack([one_hot(front, 3), one_hot(torch.full_like(front, 2), 3)], dim=1)
    depths = torch.stack([torch.where(front == 1, 0.8, 0), torch.zeros(front.shape)], dim=1)
    mpi = mpi_of_surfaces(layers, depths, torch.full((1, 1, 4, 32), -20.0), planes=11)
    warp = Shift(torch.full((1, 4), 0.5), torch.tensor([[10 / 16, 0, 0]]), torch.linspace(1, 0, 11), (4, 32))
    seen = View(mpi, warp).of(layers).argmax(1)[0, 0]
    # 8 pixels for its depth; the next plane, which is also solid, adds one at the side.
    assert seen.tolist() == [0] * 10 + [2] * 2 + [0] * 5 + [1] * 3 + [0] * 12


def test_places_are_waves_of_metres_that_fade_with_distance():
    camera = torch.tensor([[0.5, 0.8, 0.4, 0.6]])
    for metres in (4.0, 30.0):  # a wall that faces the camera
        found = encode_places(torch.full((1, 20, 40), 1 / metres), camera)[0]
        assert len(found) == PLACE_CHANNELS and found[0, 0, 0] == pytest.approx(metres**-0.5)
        places = (metres * (7.5 - 16) / 20, metres * (3.5 - 12) / 16, metres)
        pixel_sizes = (metres / 20, metres / 16, 0)
        for index, (axis, wavelength) in enumerate(WAVES):
            # The mean of the wave over a Gaussian footprint, by quadrature.
            offsets = torch.linspace(-6, 6, 2001, dtype=torch.float64)
            phases = 2 * math.pi * (places[axis] + BLUR * pixel_sizes[axis] * offsets) / wavelength
            expected = (torch.exp(1j * phases) * (-(offsets**2) / 2).softmax(0)).sum()
            sine, cosine = found[[1 + 2 * index, 2 + 2 * index], 3, 7].tolist()
            assert complex(cosine, sine) == pytest.approx(complex(expected), abs=1e-4)


def test_a_palette_is_each_classs_mean_colour_and_the_usual_one_for_an_absent_class():
    encoder = PaletteEncoder(Architecture(num_classes=3, crop_size=32))
    photo = 2 * torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)) - 1
    photo[..., :12] = photo[..., :12] / 4 + 0.5
    classes = one_hot((torch.arange(32) >= 12).expand(1, 32, 32), 3)
    encoder.segmenter.forward = lambda _: 50 * classes
    styles, loss, _ = encoder.styles_and_loss(photo, classes)

    usual = encoder.usual_colours(torch.cat(torch.std_mean(photo, (2, 3)), dim=1)).view(3, 3)
    expected = torch.stack([photo[0, ..., :12].mean((1, 2)), photo[0, ..., 12:].mean((1, 2)), usual[2]])
    torch.testing.assert_close(styles[0, 0].view(3, 3), expected, rtol=0, atol=1.5 / 384)  # `usual` counts as one pixel
    torch.testing.assert_close(loss[0], (usual - expected).abs().mean())
    assert torch.equal(styles, encoder(photo))


def test_surfaces_refuse_an_embedding():
    with pytest.raises(InputError, match="--embedding-size"):
        Architecture(sun="surfaces", embedding_size=4)
