"""Colour spaces that a file only names, and samples that do not fill their bits."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from common.errors import InputError
from common.runtime import reading
from data.images import Packed, as_rgb, open_rgb, read_image
from tests.data.test_images import display_p3
from tests.samples import adobe_rgb_exif, noise_images

COLOUR = np.array([160, 110, 80])
PHOTO = noise_images(1, 6, 4, 3)[0]
# Published matrices, from each space's linear light to sRGB's.
FROM_P3 = [[1.2249, -0.2247, 0], [-0.0420, 1.0419, 0], [-0.0197, -0.0786, 1.0979]]
FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
FROM_ADOBE = [[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]]


def in_srgb(matrix, gamma=None):
    linear = (COLOUR / 255) ** gamma if gamma else ((COLOUR / 255 + 0.055) / 1.055) ** 2.4
    expected = 255 * (1.055 * (matrix @ linear) ** (1 / 2.4) - 0.055)
    assert np.abs(expected - COLOUR).max() > 6
    return expected


def flat():
    return Image.new("RGB", (16, 16), tuple(COLOUR))


def pixels(path, **how):
    return (255 * read_image(path, **how)).permute(1, 2, 0).numpy()


def test_a_profile_counts_by_what_it_does_and_not_by_its_name(tmp_path, monkeypatch):
    called_srgb = display_p3().replace("P3  ".encode("utf-16-be"), "sRGB".encode("utf-16-be"))
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(called_srgb))
    flat().save(tmp_path / "phone.png", icc_profile=called_srgb)
    assert pixels(tmp_path / "phone.png")[0, 0] == pytest.approx(in_srgb(FROM_P3), abs=1)

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    renamed = srgb.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))
    Image.fromarray(PHOTO).save(tmp_path / "plain.png", icc_profile=renamed)
    assert np.array_equal(open_rgb(tmp_path / "plain.png"), PHOTO)

    monkeypatch.setattr(reading.settings, "data_version", 1)
    assert open_rgb(tmp_path / "phone.png").getpixel((0, 0)) == tuple(COLOUR)


def test_adobe_rgb_that_only_the_exif_names(tmp_path):
    flat().save(tmp_path / "a.jpg", exif=adobe_rgb_exif(), quality=100, subsampling=0)
    assert pixels(tmp_path / "a.jpg")[0, 0] == pytest.approx(in_srgb(FROM_ADOBE, gamma=2.2), abs=2)


def save_with_codes(path, primaries, curve):
    if path.suffix == ".png":
        chunks = PngInfo()
        chunks.add(b"cICP", bytes([primaries, curve, 0, 1]))
        flat().save(path, pnginfo=chunks)
    elif path.suffix == ".heic":
        codes = {"color_primaries": primaries, "transfer_characteristics": curve}
        pillow_heif.from_pillow(flat()).save(path, quality=100, chroma=444, **codes)
    else:
        path.write_bytes(imagecodecs.avif_encode(np.array(flat()), 100, primaries=primaries, transfer=curve))
    return path


@pytest.mark.parametrize("suffix", ["avif", "heic", "png"])
def test_colour_codes_are_followed_and_hdr_is_refused(tmp_path, suffix):
    for primaries, curve, expected in (
        (1, 13, COLOUR),
        (12, 13, in_srgb(FROM_P3)),
        (9, 13, in_srgb(FROM_BT2020)),
        (1, 8, in_srgb(np.eye(3), gamma=1)),
    ):
        path = save_with_codes(tmp_path / f"a.{suffix}", primaries, curve)
        assert pixels(path)[0, 0] == pytest.approx(expected, abs=2.5)
        for same in (open_rgb(Packed(path.name, path.read_bytes())), as_rgb(Image.open(path))):
            assert same.getpixel((0, 0)) == pytest.approx(pixels(path)[0, 0], abs=0.01)
    for curve, name in {16: "PQ", 18: "HLG"}.items():
        with pytest.raises(InputError, match=rf"is HDR \({name}\).*--no-colour-profiles"):
            read_image(save_with_codes(tmp_path / f"a.{suffix}", 9, curve))


@pytest.mark.parametrize("kind", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_whose_zero_is_white(tmp_path, kind, compression):
    top = 1 if kind is np.float32 else np.iinfo(kind).max
    stored = ((255 - PHOTO[..., 0]) / 255 * top).round(6).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", compression=compression)
    np.testing.assert_allclose(pixels(tmp_path / "a.tif")[..., 1], PHOTO[..., 0], atol=0.01)


def deep_png(path, samples):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, _ = samples.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


DEEP_WRITERS = {
    "a.png": deep_png,
    "a.tif": lambda path, x: tifffile.imwrite(path, x, photometric="rgb"),
    "packed.tif": lambda path, x: tifffile.imwrite(path, x, photometric="rgb", compression="zlib", byteorder=">"),
    "planes.tif": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), photometric="rgb", planarconfig=2, compression="zlib"
    ),
    "turned.tif": lambda path, x: tifffile.imwrite(path, np.rot90(x), photometric="rgb", extratags=[(274, "H", 1, 6)]),
}


@pytest.mark.parametrize("name", DEEP_WRITERS)
@pytest.mark.parametrize("bits", [10, 12])
def test_colour_of_ten_or_twelve_bits_in_sixteen_is_refused_and_then_rescaled(tmp_path, name, bits):
    def save(used):
        DEEP_WRITERS[name](tmp_path / name, np.rint(PHOTO * ((2**used - 1) / 255)).astype(np.uint16))
        return tmp_path / name

    with pytest.raises(InputError, match=f"uses {bits} of its 16 bits.*--image-bits"):
        read_image(save(bits))
    np.testing.assert_allclose(pixels(save(bits), image_bits=bits), PHOTO, atol=0.01)
    np.testing.assert_allclose(pixels(save(16)), PHOTO, atol=0.01)
    with pytest.raises(InputError, match="outside black to white"):
        read_image(save(16), image_bits=bits)
