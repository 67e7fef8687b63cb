import csv
import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from torchvision.utils import make_grid

from common.errors import InputError
from common.runtime import reading
from data import images
from data.images import list_images, open_rgb, read_image, write_image
from data.images.grids import grid
from data.images.masks import read_mask
from tests.samples import noise_images


def test_every_format_of_the_reference_set(outside_data, monkeypatch):
    monkeypatch.setattr(reading.settings, "colour_profiles", False)  # as the set's right results do
    monkeypatch.setattr(reading.settings, "image_bits", 16)  # some use only a sliver of theirs
    folder = outside_data("image_formats")
    expected, rows = np.load(folder / "expected.npz"), list(csv.DictReader((folder / "expected.csv").open()))
    assert len(rows) == len(list_images(folder)) == 81
    for row in rows:
        path = folder / row["file"]
        if path.name == "rgb32f_bw.tiff":
            with pytest.raises(InputError, match=path.name):
                read_image(path)
            continue
        truth, image = expected[row["file"]], read_image(path)
        assert image.dtype == torch.float32 and image.shape == (3, int(row["height"]), int(row["width"])), path
        error = np.abs(image.permute(1, 2, 0).numpy() - truth / np.iinfo(truth.dtype).max)
        assert getattr(error, row["error"])() <= float(row["tolerance"]), path
        assert np.abs(np.asarray(open_rgb(path)) - 255 * image.permute(1, 2, 0).numpy()).max() <= 0.5001, path


def test_deep_grey_alpha_and_orientation(tmp_path):
    Image.fromarray(np.array([[0, 1000, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert read_image(str(tmp_path / "deep.png"))[2, 0].tolist() == pytest.approx([0, 1000 / 65535, 1])
    Image.new("RGBA", (1, 1), (255, 0, 0, 51)).save(tmp_path / "alpha.png")
    assert read_image(tmp_path / "alpha.png").flatten().tolist() == pytest.approx([1, 0.8, 0.8])
    exif = Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert read_image(tmp_path / "turned.png")[0].tolist() == [[0], [1]]


def display_p3():
    """sRGB's profile with Display P3's primaries, adapted to D50 as in Apple's own, and another name."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.2412, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.1571, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in xyz))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))


@pytest.mark.parametrize("suffix", ["png", "tif", "heic"])
def test_display_p3_is_converted_as_the_published_matrix_says(tmp_path, suffix, monkeypatch):
    colour = np.array([180, 110, 70])
    linear = ((colour / 255 + 0.055) / 1.055) ** 2.4
    to_srgb = np.array([[1.2249, -0.2247, 0], [-0.0420, 1.0419, 0], [-0.0197, -0.0786, 1.0979]])
    expected = 255 * (1.055 * (to_srgb @ linear) ** (1 / 2.4) - 0.055)
    pillow_heif.register_heif_opener()
    Image.new("RGB", (16, 16), tuple(colour)).save(path := tmp_path / f"a.{suffix}", icc_profile=display_p3())
    tolerance = 3 if suffix == "heic" else 1  # it is lossy
    assert np.abs(expected - colour).max() > 8
    assert (255 * read_image(path)[:, 0, 0]).tolist() == pytest.approx(expected, abs=tolerance)
    assert open_rgb(path, as_stored=True).getpixel((0, 0)) == pytest.approx(colour, abs=tolerance - 1)
    monkeypatch.setattr(images, "HAS_HEIC", False)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_image(tmp_path / "a.heic")


def test_alpha_survives_a_profile_and_a_damaged_profile_is_only_a_warning(tmp_path, capsys):
    Image.new("RGBA", (1, 1), (0, 0, 0, 51)).save(tmp_path / "a.png", icc_profile=display_p3())
    assert read_image(tmp_path / "a.png").flatten().tolist() == pytest.approx([0.8] * 3)
    Image.new("RGB", (1, 1), (9, 80, 200)).save(tmp_path / "a.png", icc_profile=b"junk")
    assert open_rgb(tmp_path / "a.png").getpixel((0, 0)) == (9, 80, 200) and "profile" in capsys.readouterr().err


def test_ten_bits_in_sixteen_are_refused_with_the_flag_that_rescales_them(tmp_path, monkeypatch):
    Image.fromarray(np.array([[0, 1023]], np.uint16)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"uses 10 of its 16 bits.*--image-bits.*10"):
        open_rgb(tmp_path / "a.tif")  # as every command reads it
    assert read_image(tmp_path / "a.tif").max().item() == pytest.approx(1023 / 65535)  # floats lose nothing
    monkeypatch.setattr(reading.settings, "image_bits", 10)
    assert read_image(tmp_path / "a.tif")[0].tolist() == [[0, 1]]


SELECTED = np.eye(3, dtype=np.uint8)


@pytest.mark.parametrize(
    "values",
    [
        SELECTED,
        255 * SELECTED,
        SELECTED.astype(bool),
        SELECTED.astype(np.uint16),
        SELECTED[..., None] * np.uint8([255, 0, 0]),
        SELECTED[..., None] * np.uint8([255, 255, 255, 255]),
        SELECTED[..., None] * np.uint8([0, 0, 0, 255]),
        np.dstack([255 * SELECTED] * 3 + [np.triu(np.full((3, 3), 255, np.uint8))]),
    ],
    ids=["0 and 1", "0 and 255", "1 bit", "16 bits", "red", "white on clear", "black on clear", "a clear corner"],
)
def test_a_mask_selects_what_was_painted(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "mask.png")
    assert np.array_equal(read_mask(tmp_path / "mask.png"), SELECTED)


def test_float_grey_is_read_only_within_0_and_1(tmp_path):
    Image.new("F", (1, 1), 0.25).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif").flatten().tolist() == [0.25] * 3
    Image.new("F", (1, 1), 200).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="rescale"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_header_over_the_limit_is_refused_before_decoding(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    file = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    path.write_bytes(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:])
    with pytest.raises(InputError, match="100,000,000 pixels"):
        read_image(path)


@pytest.mark.filterwarnings("ignore")
@given(kind=st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]), where=st.floats(0, 1), byte=st.binary(max_size=1))
def test_a_damaged_file_gives_an_image_or_its_name(tmp_path, kind, where, byte):
    Image.fromarray(noise_images(1, 9, 7, 3)[0]).save(buffer := io.BytesIO(), kind)
    file, at = buffer.getvalue(), int(where * buffer.tell())
    (tmp_path / "damaged").write_bytes(file[:at] + (byte and byte + file[at + 1 :]))
    try:
        image = read_image(tmp_path / "damaged")
    except InputError as error:
        assert "damaged" in str(error)
    else:
        assert len(image) == 3 and 0 <= image.min() <= image.max() <= 1


def test_folders_as_people_have_them(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(images, "HAS_HEIC", False)
    monkeypatch.setattr(images, "SUFFIXES", images.SUFFIXES - images.HEIC)
    wanted = ["A.PNG", "b.JpEg", "été 2024/deep/c d.webp"]
    strays = [".DS_Store", "._b.jpg", "Thumbs.db", "notes.txt", "__MACOSX/x.jpg", ".git/y.png", "phone.HEIC"]
    for name in wanted + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "été 2024/loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]
    assert "phone.HEIC: pip install pillow-heif" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 3])
def test_written_images_read_back(tmp_path, channels):
    image = torch.from_numpy(noise_images(1, channels, 5, 1)[0])
    for form in (image, image / 255):
        write_image(tmp_path / "new/a.png", form)
        assert torch.equal(read_image(tmp_path / "new/a.png"), image.expand(3, -1, -1) / 255)


def test_grid_matches_torchvision():
    images = torch.from_numpy(noise_images(7, 3, 4, 5))
    assert torch.equal(grid(images), make_grid(images, nrow=2, padding=1, pad_value=255))
