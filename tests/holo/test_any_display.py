"""The shipped network on displays that it has not seen, and depth, levels and frames."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.holo_network import MEMS_LEVELS, adam
from common.errors import InputError
from common.seeding import generator
from data.depth_maps import find_partners, kind_by_name, nearness_of, read_map
from data.holo.levels import levels_of
from data.holo.phase_files import read_hologram
from data.images import open_rgb
from models.holo.classical import double_phase, sgd
from models.holo.descent import correction, nearest_level, quantised
from models.holo.displays import random_display, unlike_training
from models.holo.layers import Layers, plane_of_each_pixel
from models.holo.optics import Optics, centred, propagate, transfer_function
from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale, score, to_amplitude
from models.holo.unrolled import Unrolled
from models.holo.window import field_for
from pipelines import holo
from pipelines.holo.model import LOADER
from tests.holo.helpers import DEMO, PHOTOS, SMALL, mean_psnr, targets
from tests.jobs import ROOT

SCRIPT = ROOT / "train_holo.py"
DISPLAY = {"slm": (135, 240), "distance": 2.5, "ideal": True}
FLAGS = ("--slm", 135, 240, "--distance", 2.5, "--ideal")
PHOTO = open_rgb(PHOTOS[0])


def plain_amplitude(phases, optics):
    """By the definition, with the frames' intensities averaged."""
    fields = centred(propagate(torch.exp(1j * phases), transfer_function(optics)), optics.roi)
    return fields.abs().square().reshape(-1, *optics.roi).mean(0).sqrt()


def greys(path):
    return torch.from_numpy(np.array(Image.open(path))).long()


@pytest.mark.parametrize("frames", [1, 3])
def test_the_correction_is_the_gradient_of_the_loss(frames):
    target = targets(SMALL)[0, 0]
    phase = torch.randn(frames, *SMALL.slm, generator=generator(0)).requires_grad_()
    amplitude = plain_amplitude(phase, SMALL)
    (amplitude - target / fitted_scale(amplitude, target).detach()).square().sum().backward()
    downhill = correction(unit_field(phase.detach()), target, Propagator(SMALL)).imag
    torch.testing.assert_close(downhill, -phase.grad * frames / 2, atol=2e-5, rtol=1e-3)


def test_the_quantiser_takes_the_nearest_level_on_the_circle():
    for seed in range(20):
        levels = 9 * torch.randn(2 + seed, generator=generator(seed)).double()
        phase = 20 * torch.randn(500, generator=generator(seed, 1)).double()
        assert torch.equal(nearest_level(phase, levels), (phase[:, None] - levels).cos().argmax(1))
    uniform = torch.linspace(0, 2 * math.pi, 100_001)
    efficiency = unit_field(quantised(uniform, torch.tensor(MEMS_LEVELS)) - uniform).mean().abs() ** 2
    assert efficiency == pytest.approx(0.9600, abs=2e-4)  # (sum sin(gap / 2) / pi)^2


@pytest.mark.parametrize("distance", [2.4, -2.4])
def test_the_window_search_finds_a_field_that_exact_optics_form_better(distance):
    optics = replace(DEMO, distance=distance)
    propagator = Propagator(optics)
    target = targets(optics)

    def error(field):
        on_slm = propagator.back(field)
        for _ in range(10):  # to the nearest field that the SLM can form
            on_slm += propagator.back(field - propagator(on_slm))
        return (propagator(on_slm).abs() - target).square().mean()

    assert 10 * math.log10(error(field_for(target, optics, 0)) / error(field_for(target, optics, 12))) > 2


@pytest.mark.parametrize(
    ("optics", "least_lead"),
    [
        (Optics(638, (8, 8), 3.7, (135, 240), (110, 200)), 0),
        (Optics(450, (3.74, 3.74), -1.1, (161, 161), (131, 131)), 0),
        (Optics(520, distance=0.8, slm=(240, 135), roi=(200, 110), aperture=(0.7, 0.7, 0, 0)), -1),
    ],
    ids=["red", "square and odd, behind", "upright, filtered"],
)
def test_one_set_of_weights_against_six_steps_on_any_display(optics, least_lead):
    """In dB. With a filter it beats only Adam, so that case is a regression floor."""
    net = holo.load(**DISPLAY).model.net
    propagator = Propagator(optics)
    target = targets(optics)
    start = double_phase(target, propagator)
    with torch.no_grad():
        ours = mean_psnr(net(target, propagator), target, propagator)
        rivals = adam(target, propagator, start, 6), sgd(target, propagator, start, 6)
        rivals += (Unrolled(net.arch)(target, propagator),)  # untrained
    leads = [ours - mean_psnr(phase, target, propagator) for phase in rivals]
    assert not unlike_training(optics)
    assert leads[0] > 0 and min(leads) > least_lead


def test_optics_outside_training_are_named():
    assert not any(unlike_training(random_display((176, 320), generator(seed))) for seed in range(200))
    others = {"--distance": {"distance": 40}, "--roi": {"roi": (400, 400)}, "--dc-stop": {"dc_stop": (0.1, 0.1, 0, 0)}}
    for flag, change in others.items():
        (remark,) = unlike_training(replace(Optics(), **change))
        assert flag in remark


def test_the_shipped_file_is_small_and_names_no_path():
    contents = LOADER.shipped_files()[holo.SHIPPED].read_bytes()
    assert len(contents) < 4e6 and b"data_dir" not in contents and b"run_dir" not in contents


def test_layers_have_an_exact_adjoint_and_one_plane_is_flat():
    planes = torch.randint(3, SMALL.roi, generator=generator(0))
    layers = Layers(SMALL, [0.7, 0.75, 0.8], planes)
    u = torch.randn(SMALL.slm, dtype=torch.complex64, generator=generator(1))
    v = torch.randn(SMALL.roi, dtype=torch.complex64, generator=generator(2))
    torch.testing.assert_close((layers(u) * v.conj()).sum(), (u * layers.back(v).conj()).sum(), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(Layers(SMALL, [0.7, 0.8], 0 * planes)(u), Propagator(SMALL)(u))


def test_planes_are_even_in_dioptres_and_a_wrong_pixel_does_not_squash_them():
    depth = np.repeat([1, 4 / 3, 2, 4, np.inf], 100)[None].repeat(2, 0)
    depth[0, 0] = 1e-3
    planes = plane_of_each_pixel(torch.from_numpy(nearness_of(depth, "depth", "")), 5)
    assert planes[1, ::100].tolist() == [4, 3, 2, 1, 0]


def test_a_near_object_is_sharp_on_its_plane_and_blurred_on_the_far_one():
    """By torchoptics, which shares no code with ours."""
    import torchoptics

    model = holo.load(**DISPLAY)
    rows, columns = model.optics.roi
    photo = (np.random.default_rng(0).random((rows // 3 + 1, columns // 3 + 1)) * 150 + 80).astype(np.uint8)
    photo = photo.repeat(3, 0).repeat(3, 1)[:rows, :columns]
    depth = np.full((rows, columns), 9.0)
    depth[:, : columns // 2] = 1
    result = model.generate(Image.fromarray(photo), depth=depth, planes=2, depth_range=0.3)
    hologram = result.holograms["g"]
    assert hologram.planes == (2.5, 2.8)

    target = to_amplitude(torch.from_numpy(photo) / 255)
    source = torchoptics.Field(hologram.field().to(torch.complex128), wavelength=520e-9, spacing=6.4e-6)
    scores = {}
    for name, z in {"far": 0.025, "near": 0.028}.items():
        seen = centred(
            source.propagate_to_z(z, propagation_method="ASM", asm_pad=(400, 400)).data.abs(), (rows, columns)
        )
        halves = zip(seen.float()[None].chunk(2, -1), target[None].chunk(2, -1), strict=True)
        scores[name] = [score(*half)["psnr_amp"] for half in halves]
    assert scores["near"][0] > scores["far"][0] + 8 and scores["far"][1] > scores["near"][1] + 8


@pytest.mark.parametrize("method", ["net", "sgd"])
@pytest.mark.ci
def test_levels_are_optimised_for_and_frames_gain_more(method, tmp_path):
    np.savetxt(tmp_path / "mems.txt", MEMS_LEVELS)

    def psnr(**settings):
        return holo.load(**DISPLAY, **settings).generate(PHOTO, method, iterations=30).scores["psnr_amp"]

    assert psnr(levels=tmp_path / "mems.txt") > psnr(levels=tmp_path / "mems.txt", settle=0) + 2
    assert psnr(levels=4, frames=8) - 4 > psnr(levels=4) > psnr(levels=4, settle=0) + 2
    assert psnr(frames=3) > psnr()


def test_a_count_of_levels_survives_a_panel_that_keeps_only_the_top_bits():
    phase = holo.load(**DISPLAY, levels=4).generate(PHOTO).phase
    assert (phase.unique() >> 6).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0\n1.5\n3\n", (0, 1.5, 3)),
        ("0, 1.5, 3, 4.5, 6\n", (0, 1.5, 3, 4.5, 6)),
        ("\ufeffcode;phase\r\n1;3,5\r\n0;0,5\r\n", (0.5, 3.5)),
        ("# r g b\n0 0 0\n2 2.5 3\n", (0, 2.5)),
        ("0\n90\n180\n270\n", "radians"),
        ("0\n0.25\n0.5\n", "radians"),
        ("1 0\n2 3\n", "codes 0 to 1"),
        ("0\n1 2\n", "a line for each level"),
        ("0\nnan\n3\n", "each a number"),
    ],
)
def test_files_of_levels(text, expected, tmp_path):
    (tmp_path / "levels.csv").write_text(text, newline="")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            levels_of(str(tmp_path / "levels.csv"), "g")
    else:
        assert levels_of(str(tmp_path / "levels.csv"), "g").phases == expected


def test_levels_come_back_from_any_layout(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(40):
        phases = np.append(rng.uniform(0, 6, (rng.integers(1, 40), 3)), [[-2, -2, -2]], axis=0)
        table = phases[:, 2:] if rng.random() < 0.5 else phases
        if rng.random() < 0.5:
            table = rng.permutation(np.column_stack([np.arange(len(table)), table]))
        np.savetxt(tmp_path / "levels.txt", table, delimiter=rng.choice([" ", ",", "\t", ";"]))
        assert levels_of(str(tmp_path / "levels.txt"), "b").phases == tuple(phases[:, 2])


def test_each_format_of_a_depth_map_gives_the_same_numbers(tmp_path):
    depth = np.random.default_rng(0).integers(1, 256, (5, 7))
    Image.fromarray(depth.astype(np.uint8)).save(tmp_path / "8.png")
    Image.fromarray(depth.astype(np.uint8)).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(200 * depth.astype(np.uint16)).save(tmp_path / "16.png")
    np.save(tmp_path / "net.npy", depth[None].astype(np.float16))
    (tmp_path / "little.pfm").write_bytes(b"Pf\n7 5\n-0.003922\n" + depth[::-1].astype("<f4").tobytes())
    (tmp_path / "big.pfm").write_bytes(b"Pf\n7 5\n1.0\n" + depth[::-1].astype(">f4").tobytes())
    for file in tmp_path.iterdir():
        nearness = nearness_of(read_map(file), "depth", file)
        np.testing.assert_allclose(nearness / nearness[0, 0], depth[0, 0] / depth, rtol=1e-5, err_msg=file.name)


def test_unknown_depths_take_their_neighbours_and_odd_maps_are_refused(tmp_path):
    def row(values, kind):
        return nearness_of(np.array([values] * 2), kind, "map")[0].tolist()

    assert row([0, 2, 4, np.nan], "depth") == [0.5, 0.5, 0.25, 0.25]
    assert row([0, 20, 40, np.inf], "disparity") == [20, 20, 40, 40]
    assert row([0, 1, 100, 255], "disparity") == [0, 1, 100, 255]
    with pytest.raises(InputError, match="false colours"):
        nearness_of(np.asarray(PHOTO), "depth", "map")
    with pytest.raises(InputError, match="no depth above 0"):
        row([0, -1], "depth")
    with pytest.raises(InputError, match="same view"):
        holo.load(**DISPLAY).generate(PHOTO, depth=np.ones((10, 20)))
    with pytest.raises(InputError, match="0 files named astronaut"):
        find_partners(tmp_path, PHOTOS)
    assert (kind_by_name(ROOT / "a/disp0.pfm"), kind_by_name(ROOT / "a/depth.png")) == ("disparity", None)


@pytest.mark.ci
def test_middleburys_disparities(outside_data):
    disparity = read_map(outside_data("rgbd") / "Motorcycle/disp0GT.pfm")
    assert disparity[100, 200] == pytest.approx(13.226, abs=1e-3) and np.isinf(disparity).sum() == 7684


def test_generate_needs_no_checkpoint_and_its_frames_of_codes_reconstruct(jobs):
    np.savetxt(jobs.folder / "mems.txt", MEMS_LEVELS)
    command = (SCRIPT, "generate", PHOTOS[0], *FLAGS, "--channel", "rgb", "--levels", "mems.txt", "--frames", 2)
    output = jobs.start(*command).succeeds().output
    assert holo.SHIPPED in output and "trained only" not in output
    folder = jobs.folder / "holograms"
    listing = json.loads((folder / "optics.json").read_text())
    assert listing["version"] == 2 and len(listing["holograms"]) == 6

    amplitudes = []
    for channel in "rgb":
        names = [f"astronaut_phase_{channel}_{frame}of2.png" for frame in (1, 2)]
        record = listing["holograms"][names[0]]
        phases = torch.tensor(MEMS_LEVELS)[torch.stack([greys(folder / name) for name in names])]
        amplitudes.append(plain_amplitude(phases, Optics(**record["optics"])))
    expected = score(torch.stack(amplitudes), holo.load(**DISPLAY, channel="rgb").target(PHOTO))
    assert record["scores"]["psnr_amp"] == pytest.approx(expected["psnr_amp"], abs=0.01)

    jobs.start(SCRIPT, "reconstruct", "holograms", "--output", "seen").succeeds()
    assert (greys(jobs.folder / "seen/astronaut_recon.png") - greys(folder / "astronaut_recon.png")).abs().max() <= 1


def test_a_stored_file_of_version_2_opens():
    grey, hologram = read_hologram(ROOT / "tests/fixtures/holo_v2/dot_phase_g.png", "g")
    assert hologram.encoding.codes == (0, 1, 3, 5) and hologram.planes == (0.4, 0.416)
    torch.testing.assert_close(hologram.field(), torch.exp(1j * torch.tensor([0.0, 1, 3, 5])[grey.long()]))


@pytest.mark.ci
def test_a_hologram_in_depth_reconstructs_as_a_focal_stack_and_a_gif(jobs):
    for folder in ("photos", "maps"):
        (jobs.folder / folder).mkdir()
    PHOTO.save(jobs.folder / "photos/a.png")
    Image.fromarray(np.repeat([[1000, 3000]], 2, 0).astype(np.uint16)).save(jobs.folder / "maps/a.png")
    output = jobs.start(SCRIPT, "generate", "photos", *FLAGS, "--depth", "maps", "--planes", 3).succeeds().output
    assert "read as depth" in output
    for _ in range(2):  # the second time, the files are its own
        jobs.start(SCRIPT, "reconstruct", "holograms", "--output", "seen").succeeds()
    assert Image.open(jobs.folder / "seen/a_sweep.gif").n_frames == 4
    far, _, near = (greys(jobs.folder / f"seen/a_recon_{z}cm.png") for z in (2.5, 2.55, 2.6))
    in_focus = greys(jobs.folder / "holograms/a_recon.png")
    assert (near - in_focus)[:, :90].abs().max() <= 1 and (far - in_focus)[:, 105:].abs().max() <= 1
    assert (far - in_focus)[:, :90].abs().max() > 20


@pytest.mark.ci
def test_the_shipped_model_says_when_it_is_out_of_its_range_and_can_be_tuned_and_exported(jobs):
    output = (
        jobs.start(SCRIPT, "generate", PHOTOS[0], "--slm", 135, 240, "--distance", 4.2, "--ideal").succeeds().output
    )
    assert "trained only for a --distance from 1.91 to 3.83 cm" in output
    flags = ("--config", "any-display-smoke", "--checkpoint", holo.SHIPPED, "--steps", 2, "--lr", 1e-5)
    jobs.start(SCRIPT, *flags, "--run-dir", "run").succeeds()
    jobs.start(SCRIPT, "export", "--checkpoint", "run").succeeds()
    tuned, shipped = (holo.load(name, **DISPLAY) for name in (jobs.folder / "run/model.safetensors", holo.SHIPPED))
    torch.testing.assert_close(tuned.model.net.state_dict(), shipped.model.net.state_dict(), rtol=0, atol=1e-4)
    assert tuned.optics == shipped.optics
