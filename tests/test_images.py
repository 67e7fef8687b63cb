import csv
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.utils import make_grid

from common.errors import InputError
from data.images import list_images, open_rgb, read_image, write_image
from data.pictures import grid
from tests.samples import noise_images


def test_every_format_of_the_reference_set(outside_data):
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


def test_folders_as_people_have_them(tmp_path, capsys):
    wanted = ["A.PNG", "b.JpEg", "été 2024/deep/c d.webp"]
    strays = [".DS_Store", "._b.jpg", "Thumbs.db", "notes.txt", "__MACOSX/x.jpg", ".git/y.png", "phone.HEIC"]
    for name in wanted + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "été 2024/loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]
    assert "phone.HEIC" in capsys.readouterr().err


@pytest.mark.parametrize("channels", [1, 3])
def test_written_images_read_back(tmp_path, channels):
    image = torch.from_numpy(noise_images(1, channels, 5, 1)[0])
    for form in (image, image / 255):
        write_image(tmp_path / "new/a.png", form)
        assert torch.equal(read_image(tmp_path / "new/a.png"), image.expand(3, -1, -1) / 255)


def test_grid_matches_torchvision():
    images = torch.from_numpy(noise_images(7, 3, 4, 5))
    assert torch.equal(grid(images), make_grid(images, nrow=2, padding=1, pad_value=255))
