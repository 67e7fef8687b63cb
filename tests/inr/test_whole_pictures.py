"""All that a picture's file holds comes back, or it is refused. Pillow, libpng and tifffile are the judges."""

import io
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from common.errors import InputError
from data.images.colour_profiles import PRIMARIES, _matrix_profile
from data.inr.bitstream import Stream, parse
from data.inr.picture_files import png_of, read_picture
from data.inr.signals import Signal, rebuilt
from pipelines import inr as api
from tests.inr.test_commands import FIXTURES, SCRIPT, record

PHOTO = data.coffee()[100:164, 200:296]
P3 = _matrix_profile(PRIMARIES[12], None)
Tag = ExifTags.Base


@pytest.fixture(scope="module")
def codec():
    return api.load()


def round_trip(codec, path, **how):
    """The decoded PNG's bytes."""
    return png_of(codec.decode_whole(codec.encode(path, effort="fast", **how)))


def camera_exif(orientation=1):
    exif = Image.Exif()
    exif[Tag.Model] = "Box 3"
    exif[Tag.Orientation] = orientation
    exif[ExifTags.IFD.Exif] = {Tag.DateTimeOriginal: "2020:02:29 12:00:00"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (51.0, 28.0, 40.0)}
    return exif


def ramp():
    return np.add.outer(np.zeros(48), 30_000 + np.arange(600)).astype(np.uint16)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "1"])
def test_grey_stays_grey_and_alpha_is_exact(codec, tmp_path, mode):
    picture = Image.fromarray(PHOTO).convert(mode)
    if mode.endswith("A"):
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    picture.save(tmp_path / "a.png", **({"transparency": 0} if mode == "P" else {}))
    back = Image.open(io.BytesIO(round_trip(codec, tmp_path / "a.png", quality=80)))
    assert back.mode == {"P": "RGBA", "1": "L"}.get(mode, mode)
    ours, theirs = (np.array(x.convert("RGBA")).astype(int) for x in (back, Image.open(tmp_path / "a.png")))
    np.testing.assert_array_equal(ours[..., 3], theirs[..., 3])
    assert np.abs(ours - theirs).mean() < 3


def test_white_letters_on_nothing_stay_visible(codec):
    logo = Image.new("RGBA", (120, 40), (255, 255, 255, 0))
    ImageDraw.Draw(logo).text((5, 5), "Quintet", "white", font_size=24)
    np.testing.assert_array_equal(codec.decode(codec.encode(logo)).permute(1, 2, 0), logo)


@pytest.mark.parametrize("how", [{}, {"bpp": 0.3}], ids=["no flag", "a size"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_rough_16_bit_ramp_comes_back_within_a_hundredth_of_its_range(codec, tmp_path, suffix, how):
    heights = ramp() + np.random.default_rng(0).integers(2, size=(48, 600), dtype=np.uint16)
    Image.fromarray(heights).save(tmp_path / f"a{suffix}")
    back = imagecodecs.png_decode(round_trip(codec, tmp_path / f"a{suffix}", **how))
    assert back.dtype == np.uint16 and np.abs(back.astype(int) - heights).max() <= 6
    assert len(np.unique(back)) > 500


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_colour_keeps_its_depth(codec, tmp_path, channels):
    rng = np.random.default_rng(0)
    pixels = np.dstack([PHOTO, PHOTO[..., :1]])[..., :channels] * np.uint16(256) + rng.integers(256, dtype=np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    back = imagecodecs.png_decode(round_trip(codec, tmp_path / "a.png", quality=70))
    assert back.shape == pixels.shape and peak_signal_noise_ratio(pixels, back) > 35
    assert channels == 3 or np.array_equal(back[..., -1], pixels[..., -1])


def test_a_tiff_whose_colours_are_multiplied_by_alpha_gets_them_back(tmp_path):
    pixels = np.full((4, 4, 4), (3000, 6000, 9000, 13_107), np.uint16)  # a fifth of opaque
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read_picture(tmp_path / "a.tif").samples[:, 0, 0].tolist() == [15_000, 30_000, 45_000]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_tiff_is_turned_as_pillow_turns_it(tmp_path, orientation):
    tag = (Tag.Orientation, "H", 1, orientation)
    tifffile.imwrite(tmp_path / "a.tif", PHOTO * np.uint16(257), photometric="rgb", extratags=[tag])
    shallow = Image.fromarray(PHOTO)
    shallow.getexif()[Tag.Orientation] = orientation
    expected = np.array(ImageOps.exif_transpose(shallow)).transpose(2, 0, 1)
    np.testing.assert_array_equal(read_picture(tmp_path / "a.tif").samples // 257, expected)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_a_wide_gamut_photo_keeps_its_profile_dates_and_resolution(codec, tmp_path, capsys, suffix):
    vivid = PHOTO.copy()
    vivid[:, :32] = (10, 245, 10)  # far outside sRGB
    path = tmp_path / f"a{suffix}"
    notes = {"icc_profile": P3, "exif": camera_exif(6).tobytes(), "dpi": (300, 150)}
    Image.fromarray(vivid).save(path, quality=95, **notes) if suffix != ".tif" else Image.fromarray(vivid).save(
        path, **notes
    )
    contents = codec.encode(path, effort="fast")
    assert "where it was taken" in capsys.readouterr().err

    back = Image.open(io.BytesIO(png_of(codec.decode_whole(contents))))
    exif = back.getexif()
    assert back.info["icc_profile"] == P3 and exif[Tag.Model] == "Box 3" and exif.get(Tag.Orientation, 1) == 1
    assert exif.get_ifd(ExifTags.IFD.Exif)[Tag.DateTimeOriginal] == "2020:02:29 12:00:00"
    assert suffix == ".webp" or back.info["dpi"] == pytest.approx((150, 300), abs=0.02)
    assert back.size == (64, 96) and np.abs(np.array(back)[:24].mean((0, 1)) - (10, 245, 10)).max() < 4

    in_srgb = ImageCms.profileToProfile(back, ImageCms.ImageCmsProfile(io.BytesIO(P3)), ImageCms.createProfile("sRGB"))
    np.testing.assert_array_equal(codec.decode(contents).permute(1, 2, 0), in_srgb)


def test_strip_leaves_out_the_location_but_not_the_colours(codec, tmp_path, capsys):
    xmp = b'<x exif:GPSLatitude="51,28N"/>'
    Image.fromarray(PHOTO).save(tmp_path / "a.jpg", icc_profile=P3, exif=camera_exif(), xmp=xmp)
    assert Image.open(io.BytesIO(round_trip(codec, tmp_path / "a.jpg"))).info["xmp"] == xmp
    capsys.readouterr()
    back = Image.open(io.BytesIO(round_trip(codec, tmp_path / "a.jpg", strip=True)))
    assert back.info["icc_profile"] == P3 and not {"exif", "xmp"} & set(back.info) and not capsys.readouterr().err


def test_a_size_is_exact_with_all_extras_or_refused_with_their_cost(codec, tmp_path):
    picture = Image.fromarray(PHOTO)
    picture.putalpha(picture.getchannel("G"))
    picture.save(tmp_path / "a.png", icc_profile=P3)
    assert len(codec.encode(tmp_path / "a.png", size=6000, effort="fast")) == 6000
    with pytest.raises(InputError, match=r"transparency and metadata take .* --as-rgb"):
        codec.encode(tmp_path / "a.png", size=1000)
    assert codec.decode(codec.encode(tmp_path / "a.png", size=1000, as_rgb=True, effort="fast")).shape == (3, 64, 96)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".webp", ".png"])
def test_pages_and_frames_are_refused_unless_one_is_named(codec, tmp_path, suffix):
    first, *others = (Image.new("RGB", (40, 30), (level, 0, 0)) for level in (0, 100, 200))
    first.save(path := tmp_path / f"a{suffix}", save_all=True, append_images=others, lossless=True)
    with pytest.raises(InputError, match=r"3 pages or frames.*--frame"):
        codec.encode(path)
    with pytest.raises(InputError, match="has only 3"):
        codec.encode(path, frame=4)
    for as_rgb in (False, True):
        assert (codec.decode(codec.encode(path, frame=2, as_rgb=as_rgb))[0] == 100).all()


def test_a_preview_is_no_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PHOTO)
        file.write(PHOTO[::4, ::4], subfiletype=1)
    Image.fromarray(PHOTO).save(tmp_path / "a.mpo", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert {read_picture(file).samples.shape for file in tmp_path.iterdir()} == {(3, 64, 96)}


@pytest.mark.parametrize("name", ["cmyk.jpg", "float.tif", "deep.avif", "deep.ppm"])
def test_what_a_png_cannot_hold_is_refused_unless_it_may_become_rgb(codec, tmp_path, name):
    Image.fromarray(PHOTO).convert("CMYK").save(tmp_path / "cmyk.jpg")
    Image.fromarray(PHOTO[..., 0] / np.float32(255)).save(tmp_path / "float.tif")
    (tmp_path / "deep.avif").write_bytes(imagecodecs.avif_encode(PHOTO * np.uint16(4), 90, bitspersample=10, speed=10))
    (tmp_path / "deep.ppm").write_bytes(b"P6 96 64 65535\n" + (PHOTO * np.uint16(257)).astype(">u2").tobytes())
    with pytest.raises(InputError, match="--as-rgb"):
        codec.encode(tmp_path / name)
    assert codec.decode(codec.encode(tmp_path / name, as_rgb=True, effort="fast")).shape == (3, 64, 96)


def test_the_default_is_a_quality_and_is_not_padded(codec):
    flat = np.full((480, 640, 3), (90, 140, 200), np.uint8)
    contents = codec.encode(flat, effort="fast")
    assert len(contents) < 100 and np.array_equal(codec.decode(contents).permute(1, 2, 0), flat)
    easy, hard = (codec.encode(x, effort="fast") for x in (data.moon()[256:384, 256:384], data.grass()[:128, :128]))
    assert len(hard) > 5 * len(easy) and not easy[:-3].endswith(bytes(8))


def test_tensors_of_any_kind_come_back_as_they_were(codec):
    for channels, dtype in ((1, torch.uint8), (4, torch.uint8), (1, torch.uint16)):
        tensor = torch.arange(channels * 64).view(channels, 8, 8).to(dtype)
        back = codec.decode(codec.encode(tensor, quality=100, effort="fast"))
        assert back.dtype == dtype and back.shape == tensor.shape and (back.int() - tensor.int()).abs().max() <= 2


@pytest.mark.ci
def test_the_commands_score_against_the_file_and_say_when_it_grew(jobs, tmp_path):
    heights = data.camera()[:96, 200:328] * np.uint16(3) + 20_000
    Image.fromarray(heights).save(tmp_path / "map.png")
    Image.fromarray(data.coffee()[:128, :192]).save(tmp_path / "poor.jpg", quality=5)
    output = jobs.start(SCRIPT, "encode", "map.png", "poor.jpg", "--quality", 70).succeeds().output
    assert "poor.inr is larger than its input" in output
    jobs.start(SCRIPT, "decode", "encoded").succeeds()
    expected = peak_signal_noise_ratio(
        heights, np.array(Image.open(tmp_path / "decoded/map.png")), data_range=np.ptp(heights)
    )
    assert record(tmp_path / "encoded/map.inr")["psnr"] == pytest.approx(expected)


def test_a_version_2_file_decodes_to_its_golden_picture():
    ours = png_of(api.load("photo-v1").decode_whole(FIXTURES / "context_v2_whole.inr"))
    golden = (FIXTURES / "context_v2_whole.png").read_bytes()
    np.testing.assert_array_equal(*map(imagecodecs.png_decode, (ours, golden)))
    assert Image.open(io.BytesIO(ours)).info == Image.open(io.BytesIO(golden)).info


@given(
    st.lists(st.integers(1, 400), min_size=1, max_size=3), st.binary(min_size=1), st.binary(min_size=1, max_size=300)
)
def test_any_stream_is_parsed_back(size, payload, extras):
    stream = Stream(tuple(size), payload, extras)
    assert parse(stream.to_bytes(b"prior")) == stream


@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_damaged_extras_raise_only_a_value_error(place, change, cut):
    samples = np.arange(48, dtype=np.uint16).reshape(1, 6, 8)
    picture = Signal("picture", samples, samples[0], {"exif": camera_exif().tobytes()})
    extras = bytearray(picture.extras())
    extras[place % len(extras)] ^= change
    with suppress(ValueError), np.errstate(all="ignore"):
        assert rebuilt(picture.planes(), bytes(extras[: place % len(extras)] if cut else extras)).samples.size in (
            48,
            144,
        )
