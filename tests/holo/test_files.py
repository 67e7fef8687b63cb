"""Phase files, look-up tables, photos, and the original's configs and data files."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import train_holo
from common.errors import InputError
from common.world import World
from data.holo.phase_files import Encoding, Hologram, find_holograms, read_hologram, read_lut
from data.holo.photos import Fit, find_photos, split_photos
from data.images import list_images
from data.inputs import unique_stems
from models.holo.generators import Activation
from models.holo.optics import Optics, transfer_function
from pipelines.holo.training import set_up
from tests.holo.helpers import SMALL
from tests.samples import noise_images, write_photos

RAMP = torch.linspace(-9, 9, 43 * 54).view(43, 54)


def worst_error(encoding):
    return float((encoding.decode(encoding.encode(RAMP), SMALL.slm) * torch.exp(-1j * RAMP)).angle().abs().max())


def test_greys_follow_the_fields_convention():
    phases = torch.tensor([[-math.pi, -math.pi / 2, 0, math.pi / 2]], dtype=torch.float64)
    assert Encoding().encode(phases).tolist() == [[255, 191, 128, 64]]
    assert Encoding(inverted=False).encode(phases).tolist() == [[0, 64, 128, 191]]


@pytest.mark.parametrize("encoding", [Encoding(), Encoding(False), Encoding(panel=(50, 61))], ids=str)
def test_a_file_is_within_half_a_level(encoding):
    assert worst_error(encoding) <= math.pi / 255 + 1e-5


def test_a_look_up_table_is_undone():
    halved = Encoding(lut=tuple(40 + level // 2 for level in range(256)))  # a panel that reaches 2 pi early
    assert (halved.encode(RAMP).min(), halved.encode(RAMP).max()) == (40, 167)
    assert worst_error(halved) <= 2 * math.pi / 255 + 1e-5


def test_cropped_pixels_are_dark():
    encoding = Encoding(panel=(40, 60))
    assert encoding.decode(encoding.encode(RAMP), SMALL.slm).abs().sum() == pytest.approx(40 * 54)


@given(
    st.lists(st.integers(0, 255), min_size=256, max_size=256).filter(lambda greys: len(set(greys)) > 1),
    st.sampled_from(["{grey}", "{level} {grey}", "{level},{grey}", '"{level}";"{grey}.0"', "{level}\t{grey} # x"]),
    st.sampled_from(["", "level,grey\n", "# 520 nm\n\n"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_look_up_tables_as_people_save_them(tmp_path, greys, line, title, newline, encoding):
    text = title + "".join(line.format(level=level, grey=grey) + "\n" for level, grey in enumerate(greys))
    (tmp_path / "lut").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_lut(tmp_path / "lut") == tuple(greys)


def test_a_look_up_tables_header_decides_its_columns(tmp_path):
    rows = "".join(f"{level // 2};{level};{level / 100}\n" for level in range(256))
    (tmp_path / "lut").write_text(f"Measured at 520 nm\ngrey;level;volts\n{rows}")
    assert read_lut(tmp_path / "lut") == tuple(level // 2 for level in range(256))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1\n2\n", "2 numbers"),
        ("0.5\n" * 256, "line 1"),
        ("1 300 " * 128, "to 300"),
        ("1\nx\n", "line 2"),
        ("level,grey\n0,\n", "line 2"),
    ],
)
def test_a_wrong_look_up_table_is_named(tmp_path, text, words):
    (tmp_path / "lut").write_text(text)
    with pytest.raises(InputError, match=words):
        read_lut(tmp_path / "lut")


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=4,
)


@given(st.sampled_from(["wavelength", "pitch", "distance", "slm", "roi", "aperture", "lut", "panel", "scale"]), JUNK)
def test_a_damaged_record_is_an_error_or_usable(tmp_path, key, junk):
    record = Hologram(Encoding().encode(RAMP), SMALL, Encoding(), 1.0).write(path := tmp_path / "a.png")
    Image.open(path).copy().save(path)  # as an editor would: without the text chunk
    next(part for part in (record, record["optics"], record["encoding"]) if key in part)[key] = junk
    (tmp_path / "optics.json").write_text(json.dumps({"version": 1, "holograms": {"a.png": record}}))
    with suppress(InputError):
        hologram = read_hologram(path, "g")[1]
        assert hologram.field().isfinite().all() and math.isfinite(hologram.scale)


def test_colours_are_grouped_by_name_or_by_folder(tmp_path):
    names = ["a_phase_r.png", "a_phase_b.png", "a_recon.png", "x/a_phase_g.png", "nh/red/7.png", "nh/green/7.png"]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    found = find_holograms([tmp_path / "in", tmp_path / "in/nh", tmp_path / "in/a_recon.png"], "b")
    expected = [("a", "br"), ("a-2", "g"), ("7", "gr"), ("a_recon", "b")]
    assert [(stem, "".join(sorted(files))) for stem, files in found] == expected


@given(st.lists(st.sampled_from(["a", "A", "a-2", "a-3", "é", "e\u0301", "x" * 250, "x" * 251])))
def test_outputs_never_share_a_name(stems):
    names = unique_stems(stems)
    assert len({name.replace("e\u0301", "é").lower() for name in names}) == len(stems)
    assert all(name.startswith(stem[:200]) and len(name) < 210 for name, stem in zip(names, stems, strict=True))


def test_the_ways_to_fit_a_photo():
    pixels = noise_images(1, 30, 50, 3)[0]
    np.testing.assert_array_equal(Fit((10, 20), "crop", "bg")(Image.fromarray(pixels)), pixels[10:20, 15:35, [2, 1]])
    white = Image.new("RGB", (50, 30), "white")
    assert Fit((20, 20), "contain")(white)[:, 10, 0].tolist() == [0] * 4 + [255] * 12 + [0] * 4
    for mode in ("cover", "crop"):  # no black border counts towards a score, however small the photo
        assert Fit((90, 70), mode)(white).min() == 255
    assert Fit((9, 9), "contain")(Image.new("RGB", (5000, 1), "white")).max() == 255


def test_every_kind_of_image_file_fits(outside_data, monkeypatch):
    monkeypatch.setattr("common.runtime.reading.settings.image_bits", 16)  # some use only a sliver of theirs
    files = [file for file in list_images(outside_data("image_formats")) if file.name != "rgb32f_bw.tiff"]
    assert {tuple(Fit((9, 11)).pixels(file).shape) for file in files} == {(3, 9, 11)}


@pytest.mark.parametrize("folders", [("DIV2K_train_HR", "DIV2K_valid_HR"), ("Train", "val"), ("train", "dev")])
def test_splits_are_found_by_their_folders(tmp_path, folders):
    for name, count in zip((*folders, "DIV2K_train_LR"), (3, 2, 1), strict=True):
        write_photos(tmp_path / name, count)
    found = {split: {file.parent.name for file in files} for split, files in split_photos(tmp_path, 100).items()}
    assert found == {"train": {folders[0]}, "val": {folders[1]}}


def test_a_plain_folder_holds_out_a_fifth(tmp_path):
    train, val = split_photos(write_photos(tmp_path, 12), 100).values()
    assert (len(train), len(val), len({*train, *val})) == (10, 2, 12)


def test_a_data_yaml_takes_folders_and_lists(tmp_path):
    for name in ("a", "a/nested", "b", "c"):
        write_photos(tmp_path / "root" / name, 2)
    (tmp_path / "root/val.txt").write_bytes(f"\ufeff./c/001.png\r\n\r\n{tmp_path}/root/c/000.png\r\n".encode())
    (tmp_path / "data.yaml").write_text("path: root\ntrain:\n  - a\n  - b\nval: val.txt\n")
    found = {
        split: [str(file.relative_to(tmp_path / "root")) for file in files]
        for split, files in find_photos(tmp_path / "data.yaml").items()
    }
    assert found == {"train": ["a/000.png", "a/001.png", "b/000.png", "b/001.png"], "val": ["c/000.png", "c/001.png"]}
    for text, words in (
        ("train: gone", "does not exist"),
        ("val: root/a", "needs 'train:'"),
        ("train: root/a\nvall: x", "val"),
    ):
        (tmp_path / "data.yaml").write_text(text)
        with pytest.raises(InputError, match=words):
            find_photos(tmp_path / "data.yaml")


def direction(name, sign):
    return f"""
  {name} :
    field_res : [24, 32]
    feature_size : [8, 6.4] # um
    prop_dist : {sign}0.4
    wavelength : 532
    isQE : True
    isBandLimit : false"""


FLEXMU = f"""# a small config with the original's keys
model:
  name: 'dprc'
  pretrained_weight: False
  stage: 'only_generation'
  activation_init: {{name: 'tanh'}}
  activation_last: {{name: 'flexmu', alpha: 0.5}}
sampling_interval: 2
training: {{epochs: 3, lr0: 0.0001, nbs: 4}}
wavelength: {{r: 640, g: 520, b: 450}}
data: {{channel: 'g', image_res: [24, 32], homography_res: [16, 26], flipud: 0.25, fliplr: 0}}
target: {{target_res: [24, 32], roi_res: [18, 26], recon_scale: 0.9}}
propagation_config:{direction("forward", "")}{direction("backward", "-")}
"""


@pytest.fixture
def flexmu(tmp_path, monkeypatch):
    """The settled config, the network and the optics of a command line of the original's."""
    monkeypatch.chdir(tmp_path)
    write_photos(Path("photos/t"), 8), write_photos(Path("photos/v"), 2)
    Path("data").mkdir(), Path("data/set.yaml").write_text("path: photos\ntrain: t\nval: v\n")
    Path("g.yaml").write_text(FLEXMU)

    parsed = []

    def settle(*flags):
        argv = ["train_holo.py", "--config", "g.yaml", "--data", "set.yaml", "--batch-size", "2", *flags]
        monkeypatch.setattr("sys.argv", argv)
        monkeypatch.setattr("common.launch.launch", lambda _command, cfg: parsed.append(cfg))
        train_holo.main()
        cfg, setup = set_up(parsed.pop(), World(), train_holo.PARTS)
        net, optics = setup.net, setup.propagator.optics
        return cfg, net.arch, optics

    return settle


def test_the_originals_config_and_flags(flexmu, capsys):
    cfg, arch, optics = flexmu("--project", "out", "--cache", "disk", "--save-period", "3", "--local_rank", "-1")
    assert optics == Optics(532, (8, 6.4), 0.4, (24, 32), (18, 26), band_limit=False)
    assert (arch.model, arch.act_init.name, arch.act_last) == ("dprc", "tanh", Activation("flexmu", 0.5, 0.318))
    assert (cfg.global_batch, cfg.micro_batch, cfg.steps, cfg.eval_every, cfg.save_every) == (4, 2, 6, 4, 6)
    assert (cfg.run_dir, cfg.fit, cfg.picture, cfg.scale, cfg.flip_ud) == (Path("out/exp"), "crop", (16, 26), 0.9, 0.25)
    assert "model.stage in g.yaml is ignored" in capsys.readouterr().err


def test_overrides_reach_the_optics_and_keep_their_type(flexmu):
    for flags in (["--channel", "r"], ["--set", "data.channel=r"]):
        assert flexmu(*flags)[2].wavelength == 640
    assert flexmu("--set", "wavelength.g=515")[2].wavelength == 515
    assert flexmu("--set", "propagation_config.forward.prop_dist=0.5")[2].distance == 0.5
    cfg, arch, _ = flexmu(
        "--set",
        "training.lr0=3e-4",
        "--act-init-name",
        "flexmu",
        "--act-last-beta",
        "0.5",
        "--pretrained-weight",
        "none",
    )
    assert (cfg.lr, arch.act_init, arch.act_last) == (3e-4, Activation("flexmu"), Activation("flexmu", 0.5, 0.5))


def test_its_aperture_passes_the_same_bins(flexmu):
    size = {
        "isAperture": "true",
        "aperture_size.resolution": "[48,64]",
        "aperture_size.center": "[22,35]",
        "aperture_size.radius": "[10,13]",
    }
    optics = flexmu(*(f"--set=propagation_config.forward.{key}={value}" for key, value in size.items()))[2]
    rows, columns = np.ogrid[:48, :64]
    expected = (rows - 22) ** 2 * 13**2 + (columns - 35) ** 2 * 10**2 <= 130**2
    np.testing.assert_array_equal(np.fft.fftshift(transfer_function(replace(optics, distance=0)).abs()), expected)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lr0", "lro", "did you mean training.lr0"),
        ("isQE", "isQe", "did you mean isQE"),
        ("prop_dist : -0.4", "prop_dist : -0.5", "backward.prop_dist disagrees"),
        ("image_res: [24, 32]", "image_res: [24, 30]", "data.image_res disagrees"),
        ("alpha: 0.5", "alpha: 1", "--act-last-alpha must be at most"),
    ],
)
def test_a_wrong_key_is_named(flexmu, capsys, old, new, words):
    Path("g.yaml").write_text(FLEXMU.replace(old, new))
    with pytest.raises(SystemExit):
        flexmu()
    assert words in capsys.readouterr().err
