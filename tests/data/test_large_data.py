"""Data of any size: the shuffle with no table, tokens and tars in place, fingerprints, and remembered scans."""

import io
import os
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from common import InputError, RunConfig
from common.loader import LARGEST_TABLE, Steps
from common.runtime.reading import settings
from common.seeding import generators, shuffled, shuffled_at
from data import image_folder, inputs
from data.fingerprint import fingerprint
from data.image_folder import read_image_folder
from data.image_sets.dataset import DataSpec
from data.images import open_rgb
from data.shards import TarShards
from data.tokens import PADDING, TokenFile, open_tokens, read_corpus
from models.ddpm.diffusion import to_pixels
from tests.jobs import ROOT, metrics
from tests.samples import noise_images, write_classes

# ----------------------------------------------------------------------------------------------------------------------
# The shuffle


@given(st.integers(1, 3000), st.integers(0, 99))
def test_the_shuffle_with_no_table_is_a_permutation(count, seed):
    assert shuffled_at(torch.arange(count), count, seed).sort().values.tolist() == list(range(count))


def test_it_spreads_neighbours_evenly_and_independently():
    count = 9 * 10**9
    first, second = (shuffled_at(torch.arange(20_000), count, 0, epoch).numpy() / count for epoch in (0, 1))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    for one, other in ((first[:-1], first[1:]), (first, second)):
        assert stats.chisquare(np.histogram2d(one, other, 10)[0].ravel()).pvalue > 0.01


def items(count, step, slots, **settings):
    return Steps.of(lambda draw: draw.items, count, RunConfig(global_batch=6, **settings), slots)[step].tolist()


def test_ranks_share_a_huge_sets_batch_also_across_an_epochs_end():
    count = 9 * 10**9 + 3
    step = count // 6 + 1
    whole = items(count, step, range(6))
    assert items(count, step, range(2)) + items(count, step, range(2, 6)) == whole and len(set(whole)) == 6
    assert whole[3:] == shuffled_at(torch.arange(3), count, 0, "order", 1).tolist()


def test_stored_runs_and_small_sets_keep_the_table():
    for count, version in ((LARGEST_TABLE, 2), (LARGEST_TABLE + 1, 1)):
        assert items(count, 1, range(6), data_version=version) == shuffled(count, 0, "order", 0)[:6].tolist()


# ----------------------------------------------------------------------------------------------------------------------
# Tokens


def write_llmc(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    path.write_bytes(header.tobytes() + tokens.astype("<u2").tobytes())


WRITERS = {
    "a.bin": lambda path, tokens: tokens.astype("<u2").tofile(path),
    "wide.bin": lambda path, tokens: tokens.astype("<u4").tofile(path),
    "long.bin": lambda path, tokens: tokens.astype("<i8").tofile(path),
    "llmc.bin": write_llmc,
    "a.npy": lambda path, tokens: np.save(path, tokens.astype(">i4")),
}


@given(st.sampled_from(list(WRITERS)), st.integers(30, 300), st.integers(1, 40), st.sampled_from([4, 65, 50_257]))
def test_windows_hold_each_token_once_in_every_format(tmp_path, name, count, length, vocabulary):
    tokens = np.random.default_rng(count).integers(vocabulary, size=count)
    WRITERS[name](tmp_path / name, tokens)
    inputs, targets = map(torch.cat, zip(*TokenFile(tmp_path / name, length, random_crops=False), strict=True))
    assert inputs[targets != PADDING].tolist() == tokens[:-1].tolist()
    assert targets[targets != PADDING].tolist() == tokens[1:].tolist()


def test_random_crops_start_everywhere_and_never_span_two_files(tmp_path):
    for name, first in (("a.npy", 0), ("b.npy", 100)):
        np.save(tmp_path / name, np.arange(first, first + 22))
    windows = TokenFile([tmp_path / "a.npy", tmp_path / "b.npy"], 4)
    torch.manual_seed(0)
    drawn = [windows[index] for _ in range(60) for index in range(len(windows))]
    assert {int(inputs[0]) for inputs, _ in drawn} == {*range(21), *range(100, 121)}
    assert all(((targets == inputs + 1) | (targets == PADDING)).all() for inputs, targets in drawn)


def test_a_corpus_is_split_by_its_names_or_at_its_end(tmp_path):
    for number, name in enumerate(["web_train_1.bin", "web_train_2.bin", "web_val_0.bin"]):
        write_llmc(tmp_path / name, np.full(100, 40_000 + number))
    corpus = read_corpus(tmp_path)
    assert [[one.path.name for one in split] for split in (corpus.train, corpus.test)] == [
        ["web_train_1.bin", "web_train_2.bin"],
        ["web_val_0.bin"],
    ]
    assert corpus.likely_vocab_size() == 50_304 and not corpus.is_text

    (tmp_path / "the test of time.txt").write_bytes(bytes(range(1, 201)))
    corpus = read_corpus(tmp_path / "the test of time.txt")
    assert corpus.val[0].read(0, 99).tolist() == list(range(191, 201)) and corpus.train[0].count == 190
    assert corpus.to_score(TokenFile(corpus.val, 7).fingerprint) == corpus.val
    assert corpus.to_score("another model's")[0].count == 200


def test_bad_token_files_are_named(tmp_path):
    np.save(tmp_path / "floats.npy", np.zeros(50))
    (tmp_path / "odd.bin").write_bytes(b"x" * 101)
    (tmp_path / "wide.txt").write_text("hello", "utf-16")
    write_llmc(tmp_path / "cut.bin", np.arange(100))
    os.truncate(tmp_path / "cut.bin", 1100)
    for name, words in {
        "floats.npy": "whole",
        "odd.bin": "--token-bits",
        "wide.txt": "UTF-8",
        "cut.bin": "again",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{words}"):
            open_tokens(tmp_path / name)
    np.save(tmp_path / "large.npy", np.arange(300))
    with pytest.raises(InputError, match=r"299.*--vocab-size"):
        TokenFile(tmp_path / "large.npy", 400, random_crops=False, vocab_size=256)[0]


# ----------------------------------------------------------------------------------------------------------------------
# Fingerprints


def test_a_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    first = write_classes(tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    assert fingerprint(first) == fingerprint(str(second))
    (second / "cat/000.png").rename(second / "cat/0.png")
    assert fingerprint(first) != fingerprint(second)

    tokens = torch.arange(10**5)
    changed = tokens.clone()
    changed[77_777] = 0
    assert fingerprint(tokens) == fingerprint(tokens.numpy()) != fingerprint(changed)
    assert fingerprint(tokens) != fingerprint(tokens.view(100, -1))


def test_a_huge_file_is_sampled_up_to_its_last_byte(tmp_path):
    seen = set()
    for last in (b"a", b"b"):
        with (tmp_path / "huge").open("wb") as file:
            file.seek(10**11)
            file.write(last)
        seen.add(fingerprint(tmp_path / "huge"))
    assert len(seen) == 2


# ----------------------------------------------------------------------------------------------------------------------
# Tars


def write_tar(path, files, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))


@given(
    st.dictionaries(
        st.text("abé/", min_size=1, max_size=150).map(lambda text: f"k{text}k"),
        st.dictionaries(st.sampled_from(["jpg", "txt", "seg.png"]), st.binary(max_size=1100), min_size=1),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    st.sampled_from(["", "./"]),
)
def test_any_sample_of_a_shard_comes_back_whole(tmp_path_factory, samples, tar_format, prefix):
    files = {}
    for key, sample in samples.items():
        for ending, contents in sample.items():
            files |= {f"{prefix}._{len(files)}": b"macOS", f"{prefix}{key}.{ending}": contents}
    write_tar(path := tmp_path_factory.mktemp("shard") / "a.tar", files, format=tar_format)
    assert list(TarShards(path)) == [{"__key__": key.encode(), **sample} for key, sample in samples.items()]


def test_shards_that_cannot_be_read_in_place_are_named(tmp_path):
    write_tar(tmp_path / "zipped.tar", {"a.txt": b"a"}, "w:gz")
    write_tar(tmp_path / "cut.tar", {"a.txt": bytes(5000), "b.txt": b"b"})
    os.truncate(tmp_path / "cut.tar", 3000)
    for name, words in {"zipped.tar": "gunzip", "cut.tar": "end"}.items():
        with pytest.raises(InputError, match=f"{name}.*{words}"):
            TarShards(tmp_path / name)


IMAGES = noise_images(20, 24, 40, 3)


def as_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def settle(folder):
    """As if it had been written long ago."""
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (10**9, 10**9))
    return folder


@pytest.fixture
def shards(tmp_path):
    for number, indices in enumerate((range(12), range(12, 20))):
        files = {}
        for index in indices:
            files |= {f"{index}.cls": str(index % 3).encode(), f"{index}.png": as_png(IMAGES[index])}
        write_tar(tmp_path / f"shards/train-{number}.tar", files)
    return settle(tmp_path / "shards")


def test_images_in_place_are_those_of_the_cache_and_leave_no_decoded_copy(shards, tmp_path):
    in_place = DataSpec(shards, cache_dir=tmp_path / "small").load(16)
    cached = DataSpec(shards, cache_dir=tmp_path / "large", cache_shards=True).load(16)
    assert torch.equal(in_place.train[range(16)], cached.train[range(16)])
    assert torch.equal(in_place.train.labels(range(16)), cached.train.labels(range(16)))
    sizes = [sum(file.stat().st_size for file in (tmp_path / name).glob("*.u8")) for name in ("small", "large")]
    assert sizes == [20 * 4 * 4 * 3, 20 * 16 * 16 * 3]  # thumbnails, which show that each image can be read


def test_random_crops_are_parts_of_the_image_from_all_over(shards):
    images = DataSpec(shards, crop="random", hold_out=False).load(24).train
    crops = to_pixels(images.clean([5] * 200, generators(range(200)))).permute(0, 2, 3, 1).numpy()
    lefts = Counter(left for crop in crops for left in range(17) if (crop == IMAGES[5][:, left : left + 24]).all())
    assert len(lefts) == 17 and lefts.total() == 200
    assert (images[[5]][0].permute(1, 2, 0).numpy() == IMAGES[5][:, 8:32]).all()  # validation takes the centre


def test_the_templates_reader_takes_shards_and_long_lists(shards, monkeypatch):
    folder = read_image_folder(shards)
    assert folder.classes == ("0", "1", "2") and (len(folder.train), len(folder.val)) == (16, 4)
    for file, label in folder.train + folder.val:
        index = int(file.name.removesuffix(".png"))
        assert label == index % 3 and (np.asarray(open_rgb(file)) == IMAGES[index]).all()
    monkeypatch.setattr(image_folder, "LONG", 1)
    long = read_image_folder(shards)
    assert long.train + long.val == folder.train + folder.val and long.train[-3:] == folder.train[-3:]


@pytest.mark.ci
@pytest.mark.parametrize("command", ["examples/train_template.py", "train_ddpm.py --crop random"])
def test_a_script_trains_on_shards_alike_on_any_ranks_and_evaluates(jobs, shards, command):
    script, *flags = command.split()
    for ranks in (1, 2):
        words = ("--config", "smoke", "--data-dir", shards, "--steps", 1, "--procs", ranks, "--run-dir", ranks)
        jobs.start(ROOT / script, *words, *flags).succeeds()
    assert metrics(jobs.folder / "2")[0] == pytest.approx(metrics(jobs.folder / "1")[0], rel=1e-3)
    jobs.start(ROOT / script, "evaluate", "--checkpoint", 1, *(["--count", 8] if flags else [])).succeeds()


# ----------------------------------------------------------------------------------------------------------------------
# Scans


@pytest.mark.parametrize(
    "read",
    [lambda folder: read_image_folder(folder).metadata, lambda folder: DataSpec(folder).load(8).metadata],
    ids=["template", "diffusion"],
)
def test_one_rank_scans_a_restart_does_not_and_a_change_is_seen(tmp_path, monkeypatch, read):
    folder = settle(write_classes(tmp_path / "pets"))
    walks, walk = [], inputs._walk
    monkeypatch.setattr(inputs, "_walk", lambda folder: walks.append(folder) or walk(folder))

    def start(start_id, is_restart):
        monkeypatch.setattr(settings, "start_id", start_id)
        monkeypatch.setattr(settings, "is_restart", is_restart)
        walks.clear()
        return read(folder), len(walks)

    found, _ = start("first", is_restart=False)
    assert [start("first", False), start("second", True), start("new", False)] == [(found, 0), (found, 0), (found, 1)]
    (folder / "cat/003.png").write_bytes(as_png(IMAGES[0]))  # the folder's own time stays
    edited, _ = start("third", is_restart=True)
    settle(folder)
    start("fourth", is_restart=False)
    (folder / "dog/004.png").unlink()
    assert found != edited != start("fifth", is_restart=True)[0]


def test_a_new_run_reuses_the_scan_of_shards_unless_one_has_come(shards, monkeypatch):
    (shards / "more").mkdir()
    settle(shards)
    monkeypatch.setattr(settings, "start_id", "first")
    assert len(read_image_folder(shards).train) == 16
    monkeypatch.setattr(settings, "start_id", "second")
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "open", None)
        assert len(read_image_folder(shards).train) == 16
    shutil.copy(shards / "train-0.tar", shards / "more/train-2.tar")
    assert len(read_image_folder(shards).train) == 25
