"""Data sets inside other files: zips, tars, parquet, and CIFAR-100."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.errors import InputError
from data.image_sets.cache import Preparation
from data.image_sets.layouts import detect_layout
from data.inr.pictures import Choice, load_tiles
from tests.data.test_image_sets import labels, load, pixels
from tests.samples import noise_images

IMAGES = noise_images(6, 8, 8, 3)
EDM2_NAMES = [f"{index // 3:05d}/img{index:08d}.png" for index in range(6)]


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path, files):
    """A zip, a tar or a folder, by the suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, contents in files.items():
                archive.writestr(name, contents)
    elif path.suffix:
        with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
            for name, contents in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
    else:
        for name, contents in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(contents)
    return path


def edm2(numbers, top=""):
    about = {"labels": numbers and [[name, number] for name, number in zip(EDM2_NAMES, numbers, strict=False)][::-1]}
    files = {name: png(image) for name, image in zip(EDM2_NAMES[::-1], IMAGES[::-1], strict=True)}
    return {top + name: contents for name, contents in (files | {"dataset.json": json.dumps(about).encode()}).items()}


@pytest.mark.parametrize(("name", "top"), [("a.zip", ""), ("a.zip", "zipped again/"), ("unpacked", "")])
@pytest.mark.parametrize("numbers", [[2, 0, 1, 1, 0, 2], None, [[0.5, 1]] * 6], ids=["classes", "none", "vectors"])
def test_edm2s_labels_come_from_its_file_not_its_folders(tmp_path, name, top, numbers):
    data = load(write(tmp_path / name, edm2(numbers, top)), 8)
    has_classes = numbers is not None and numbers[0] == 2
    assert np.array_equal(pixels(data.train), IMAGES)
    assert (labels(data.train), data.classes) == ((numbers, ("0", "1", "2")) if has_classes else ([-1] * 6, ()))


def test_a_folder_can_still_be_read_as_a_plain_tree(tmp_path):
    folder = write(tmp_path / "a", edm2([2, 0, 1, 1, 0, 2]))
    assert load(folder, 8, dataset="folder").classes == ("00000", "00001")
    (folder / "dataset.json").write_text('{"labels": ["cat", "dog"]}')  # another program's
    assert load(folder, 8).classes == ("00000", "00001")


@pytest.mark.parametrize(("numbers", "words"), [([0] * 5, "no label for 00001/img00000005"), ([-1] * 6, "-1, not a")])
def test_bad_labels_are_named(tmp_path, numbers, words):
    with pytest.raises(InputError, match=words):
        load(write(tmp_path / "a.zip", edm2(numbers)), 8)


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
@pytest.mark.parametrize("splits", [["train/"] * 4 + ["val/"] * 2, [""] * 6], ids=["splits", "no splits"])
def test_an_archive_reads_like_its_folder(tmp_path, name, splits):
    classes = ["cat", "cat", "dög", "dög", "dög", "dög"]
    files = {f"pets/{splits[i]}{classes[i]}/{i}.PNG": png(IMAGES[i]) for i in range(6)}
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.fromarray(IMAGES[0].repeat(16, 0).repeat(8, 1)).save(jpeg := io.BytesIO(), "JPEG", exif=exif)
    files[f"pets/{splits[5]}dög/9.jpg"] = jpeg.getvalue()
    files |= {"__MACOSX/pets/._0.PNG": b"junk", "pets/.hidden.png": b"junk", "pets/notes.txt": b"text"}
    packed, unpacked = load(write(tmp_path / name, files), 8), load(write(tmp_path / "b", files) / "pets", 8)
    assert packed.classes == unpacked.classes == ("cat", "dög")
    for split in ("train", "held_out"):
        ours, expected = getattr(packed, split), getattr(unpacked, split)
        every = range(len(expected))
        assert len(ours) == len(expected) and (ours[every] == expected[every]).all()
        assert ours.labels(every).tolist() == expected.labels(every).tolist()
    assert load(tmp_path / name, 8, cache_shards=True).metadata == unpacked.metadata


def shard(indices):
    files = {}
    for i in indices:
        files |= {f"./s/{i}.cls": f"{i % 3}\n".encode(), f"./s/{i}.mask.png": png(IMAGES[0])}
        files |= {f"./s/{i}.png": png(IMAGES[i]), f"./s/{i}.txt": b"a caption"}
    return files


def test_tar_shards(tmp_path):
    for name, indices in {"x-train-000000.tar": [0, 1], "x-train-000001.tar": [2, 3], "val/0.tar": [4, 5]}.items():
        write(tmp_path / "shards" / name, shard(indices))
    data = load(tmp_path / "shards", 8)
    assert np.array_equal(pixels(data.train), IMAGES[:4]) and np.array_equal(pixels(data.held_out), IMAGES[4:])
    assert labels(data.train) == [0, 1, 2, 0] and detect_layout(tmp_path / "shards").splits["train"].count() == 4
    assert labels(load(tmp_path / "shards/val/0.tar", 8).train) == [1, 2]


def test_a_tar_that_was_cut_between_two_files_is_refused(tmp_path):
    path = write(tmp_path / "a.tar", shard(range(6)))
    with tarfile.open(path) as archive:
        cut = archive.getmember("./s/5.cls").offset
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(InputError, match="ends early"):
        load(path, 8)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_a_bad_image_inside_is_named_and_may_be_skipped(tmp_path, name):
    path = write(tmp_path / name, {"a/0.png": png(IMAGES[0]), "a/1.png": b"no", "b/2.png": png(IMAGES[2])})
    with pytest.raises(InputError, match=f"{name}/a/1.png is not an image"):
        load(path, 8)
    data = load(path, 8, skip_unreadable=True)
    assert np.array_equal(pixels(data.train), IMAGES[[0, 2]]) and labels(data.train) == [0, 1]


def write_parquet(path, images, numbers, image_column="image", label_column="label"):
    """As the datasets library writes it."""
    features = {image_column: {"_type": "Image"}, label_column: {"names": ["a", "b", "c"], "_type": "ClassLabel"}}
    cells = [{"bytes": png(image), "path": None} for image in images]
    column = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    table = pa.table({"id": range(len(images)), image_column: column, label_column: numbers})
    path.parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(about), path, row_group_size=2)
    return path


@pytest.mark.parametrize("columns", [("image", "label"), ("img", "fine_label")])
def test_the_hubs_parquet(tmp_path, columns):
    write_parquet(tmp_path / "set/data/train-00001-of-00002.parquet", IMAGES[3:4], [1], *columns)
    write_parquet(tmp_path / "set/data/train-00000-of-00002.parquet", IMAGES[:3], [2, 0, 1], *columns)
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", IMAGES[4:], [-1, -1], *columns)
    data = load(tmp_path / "set", 8)
    assert np.array_equal(pixels(data.train), IMAGES[:4]) and np.array_equal(pixels(data.test), IMAGES[4:])
    assert (labels(data.train), data.classes, data.test.has_labels) == ([2, 0, 1, 1], ("a", "b", "c"), False)

    shutil.copytree(tmp_path / "set/data", tmp_path / "set/other")
    with pytest.raises(InputError, match="give one of them"):
        load(tmp_path / "set", 8)


def test_grey_parquet_stays_grey_and_other_tables_are_refused(tmp_path):
    assert load(write_parquet(tmp_path / "a.parquet", IMAGES[..., 0], [0] * 6), 8).channels == 1
    with pytest.raises(InputError, match="label 3, and there are 3 classes"):
        load(write_parquet(tmp_path / "b.parquet", IMAGES, [3] * 6), 8)
    pq.write_table(pa.table({"url": ["a"], "caption": ["b"]}), tmp_path / "c.parquet")
    with pytest.raises(InputError, match=r"none of its columns \(url, caption\)"):
        load(tmp_path / "c.parquet", 8)


@pytest.mark.parametrize("name", ["data", "data/cifar-100-python.tar.gz"])
def test_cifar100(tmp_path, name):
    images = noise_images(6, 32, 32, 3)
    rows = images.transpose(0, 3, 1, 2).reshape(6, 3072)
    contents = {
        "train": {b"data": rows[:4], b"fine_labels": [99, 0, 1, 2], b"coarse_labels": [19] * 4},
        "test": {b"data": rows[4:], b"fine_labels": [5, 6], b"coarse_labels": [1, 1]},
        "meta": {b"fine_label_names": [b"kind %d" % i for i in range(100)], b"coarse_label_names": [b"x"] * 20},
    }
    files = {f"cifar-100-python/{file}": pickle.dumps(value, 2) for file, value in contents.items()}
    for path in (write(tmp_path / name, files), tmp_path / "data"):
        data = load(path, 32)
        assert np.array_equal(pixels(data.train), images[:4]) and np.array_equal(pixels(data.test), images[4:])
        assert labels(data.train) == [99, 0, 1, 2] and data.classes[99] == "kind 99"


@given(st.sampled_from(["a.zip", "a.tar", "a.tgz", "a.parquet"]), st.floats(0, 1), st.binary(max_size=8))
def test_a_damaged_archive_gives_images_or_a_message(tmp_path, name, where, patch):
    if name == "a.parquet":
        path = write_parquet(tmp_path / name, IMAGES, [0] * 6)
    else:
        path = write(tmp_path / name, edm2([0] * 6) if name == "a.zip" else shard(range(2)))
    contents = path.read_bytes()
    at = int(where * len(contents))
    path.write_bytes(contents[:at] + patch + (contents[at + len(patch) :] if patch else b""))
    try:
        source = detect_layout(path).splits["train"]
        assert all(image.shape == (8, 8, 3) for image, _ in source.read()) and source.count()
    except InputError as error:
        assert name in str(error)


def test_a_wide_shape_has_another_cache_key_than_a_square():
    assert repr(Preparation(8, 3)) != repr(Preparation(8, 3, width=16))
    assert repr(Preparation(8, 3, width=16)) != repr(Preparation(8, 3, width=32))


@pytest.mark.parametrize(("height", "width"), [(4, 8), (8, 2), (16, 16)])
def test_any_shape_is_cut_from_the_centre(height, width):
    from torchvision.transforms.functional import center_crop

    photo = Image.fromarray(noise_images(48, 64, 3))
    zoom = min(48 // height, 64 // width)
    expected = center_crop(photo, [zoom * height, zoom * width]).resize((width, height), Image.Resampling.BILINEAR)
    assert np.array_equal(Preparation(height, 3, width=width)(photo), expected)


def counts(path):
    return {name: source.count() for name, source in detect_layout(path).splits.items()}


def test_a_zip_whose_names_begin_with_a_dot_and_a_slash(tmp_path):
    files = {f"{name}/{index}.png": png(IMAGES[index]) for index, name in enumerate("aabbbb")}
    dotted = load(write(tmp_path / "a.zip", {f"./{name}": contents for name, contents in files.items()}), 8)
    assert dotted.metadata == load(write(tmp_path / "b.zip", files), 8).metadata and dotted.classes == ("a", "b")


def test_a_damaged_member_of_a_zip_is_named_and_may_be_skipped(tmp_path):
    path = write(tmp_path / "a.zip", {f"{index}.png": png(image) for index, image in enumerate(IMAGES)})
    path.write_bytes(path.read_bytes().replace(png(IMAGES[1])[60:70], bytes(10)))
    with pytest.raises(InputError, match=r"--skip-unreadable:\n.*1\.png: Bad CRC"):
        load(path, 8)
    assert np.array_equal(pixels(load(path, 8, skip_unreadable=True).train), IMAGES[[0, 2, 3, 4, 5]])
    assert load_tiles(path, (8, 8), 9, 1, choice=Choice(skip_unreadable=True)).images == 4


@pytest.mark.parametrize("kind", ["tar", "parquet", "npy", "zip"])
def test_a_stray_picture_does_not_replace_a_packed_data_set_nor_a_stray_archive_the_photos(tmp_path, kind):
    folder = write(tmp_path / "data", {"preview.png": png(IMAGES[0]), "notes/a.txt": b"text"})
    if kind == "parquet":
        pq.write_table(pa.table({"image": [png(image) for image in IMAGES]}), folder / "a.parquet")
    elif kind == "npy":
        np.save(folder / "a.npy", IMAGES)
    else:
        write(folder / f"a.{kind}", {f"{index}.png": png(image) for index, image in enumerate(IMAGES)})
    assert counts(folder) == {"train": 6}
    write(folder, {f"{index}.png": png(IMAGES[0]) for index in range(3)})
    with pytest.raises(InputError, match=f"4 pictures, and more images in a.{kind}.*--dataset folder"):
        counts(folder)
    write(folder, {f"{index}.png": png(IMAGES[0]) for index in range(7)})  # as when it was unpacked beside itself
    assert counts(folder) == {"train": 8}


def test_files_that_hold_no_images_leave_a_small_folder_of_photos_alone(tmp_path):
    folder = write(tmp_path / "data", {"a.png": png(IMAGES[0])})
    write(folder / "code.tar", {"a.py": b"", "b.py": b""})
    np.save(folder / "eval.npy", np.zeros((9, 12), np.float32))
    pq.write_table(pa.table({"caption": ["a", "b"]}), folder / "captions.parquet")
    assert detect_layout(folder).kind == "folder"


def test_img2datasets_tables_only_describe_its_tars(tmp_path):
    for number, indices in enumerate(([0, 1, 2], [3, 4])):
        write(tmp_path / f"{number:05d}.tar", {f"{index:09d}.png": png(IMAGES[index]) for index in indices})
        pq.write_table(pa.table({"url": ["a"] * 3}), tmp_path / f"{number:05d}.parquet")
        (tmp_path / f"{number:05d}_stats.json").write_text("{}")
    assert np.array_equal(pixels(load(tmp_path, 8).train), IMAGES[:5])


@pytest.mark.parametrize(
    ("classes", "member"), [(("n01440764", "n02102040"), "{}_{}.png"), (("cat", "dog"), "{}/{}.png")]
)
def test_a_tar_for_each_class(tmp_path, classes, member):
    for name, indices in zip(classes, ([0, 1], [2, 3, 4]), strict=True):
        write(tmp_path / f"data/train/{name}.tar", {member.format(name, i): png(IMAGES[i]) for i in indices})
    write(tmp_path / f"data/val/{classes[1]}.tar", {member.format(classes[1], 5): png(IMAGES[5])})
    data = load(tmp_path / "data", 8)
    assert (data.classes, labels(data.train), labels(data.held_out)) == (classes, [0, 0, 1, 1, 1], [1])


ANIMALS = {"b1/0.png": "fox", "b1/1.png": "cat", "b2/2.png": "dög"}
METADATA = {
    "metadata.csv": "file_name,label\n" + "".join(f"{file},{name}\n" for file, name in ANIMALS.items()),
    "METADATA.CSV": "\ufeffsep=;\r\nLabel;text;file_name\r\n"
    + "".join(f'{n};"a; b";./{f}\r\n' for f, n in ANIMALS.items()),
    "metadata.jsonl": "".join(json.dumps({"file_name": f, "label": n}) + "\n" for f, n in ANIMALS.items()),
}


@pytest.mark.parametrize("name", ["a", "a.zip", "a.tar"])
@pytest.mark.parametrize("table", METADATA)
def test_the_hubs_metadata_gives_the_classes(tmp_path, name, table):
    files = {f"train/{file}": png(image) for file, image in zip(ANIMALS, IMAGES, strict=False)}
    data = load(write(tmp_path / name, files | {f"train/{table}": METADATA[table].encode()}), 8)
    assert (data.classes, labels(data.train)) == (("cat", "dög", "fox"), [2, 0, 1])
    files |= {"train/b2/new.png": png(IMAGES[5]), f"train/{table}": METADATA[table].encode()}
    with pytest.raises(InputError, match=r"no label for train/b2/new\.png"):
        load(write(tmp_path / name, files), 8)


def test_captions_are_no_classes(tmp_path):
    files = {file: png(image) for file, image in zip(ANIMALS, IMAGES, strict=False)}
    files["metadata.csv"] = b'file_name,text\nb1/0.png,"a fox,\nasleep"\n'
    assert load(write(tmp_path / "a", files), 8).classes == ("b1", "b2")


@given(st.sampled_from(list(METADATA)), st.integers(0, 120), st.binary(max_size=4))
def test_damaged_metadata_is_read_or_refused(tmp_path, table, place, damage):
    files = dict.fromkeys(ANIMALS, b"")
    contents = METADATA[table].encode()
    files[table] = contents[:place] + damage + contents[place + 2 :]
    with suppress(InputError):
        assert counts(write(tmp_path / "a.zip", files)) == {"train": 3}
