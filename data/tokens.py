"""Files of tokens as a `Dataset` of windows, read in place, so that their size does not matter.

NAME.bin    bare 16- or 32-bit numbers, as nanoGPT writes them, or with llm.c's header
NAME.npy    an array of whole numbers
any other   text, whose bytes are its tokens
"""

import hashlib
import math
import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from common.errors import InputError
from common.runtime.files import must_exist
from data.array_files import reading
from data.fingerprint import add_files
from data.image_sets.sources import split_named
from data.inputs import list_files, read_range

PADDING = -100  # the target beyond a file's end, which F.cross_entropy ignores
LLMC_HEADER_BYTES = 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
TEXT_SUFFIXES = (".txt", ".md")  # in a folder
VOCABULARIES = (256, 1024, 32_768, 50_304, 65_536, 131_072, 2**18)  # 50,304 holds GPT-2's, and suits a GPU
HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 10**7  # tokens


@dataclass(frozen=True)
class Stretch:
    """Tokens that follow each other in one file."""

    path: Path
    offset: int  # in bytes
    count: int
    dtype: np.dtype

    def read(self, start: int, count: int) -> np.ndarray:
        """Fewer than `count` at its end."""
        size = self.dtype.itemsize
        contents = read_range(self.path, self.offset + start * size, min(count, self.count - start) * size)
        return np.frombuffer(contents, self.dtype)

    def sample(self) -> np.ndarray:
        """Some of its tokens, from all over."""
        return np.concatenate([self.read(self.count * part // 16, 2**14) for part in range(16)])

    def part(self, start: int, stop: int) -> "Stretch":
        """Like a slice."""
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)


def open_tokens(path: Path, bits: int | None = None) -> Stretch:
    """A whole file. `bits` is the size of a .bin's tokens, which is otherwise told from their values."""
    must_exist(path)
    size = path.stat().st_size
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with reading(path):
            array = np.load(path, mmap_mode="r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise InputError(f"{path} holds {array.dtype} of shape {array.shape}: tokens are whole numbers, in C order")
        return Stretch(path, array.offset, array.size, array.dtype)
    if suffix != ".bin":
        if b"\0" in read_range(path, 0, min(size, 4096)):
            raise InputError(f"{path} is not UTF-8 text. Save it as that, unpack it, or name a file of tokens .bin")
        return Stretch(path, 0, size, np.dtype("u1"))

    magic, _, claimed = np.frombuffer(read_range(path, 0, 12), "<i4").tolist() if size >= 12 else (0, 0, 0)
    if magic in LLMC_TYPES:
        dtype = np.dtype(LLMC_TYPES[magic])
        if size != LLMC_HEADER_BYTES + claimed * dtype.itemsize:
            raise InputError(f"{path} should hold {claimed:,} tokens, by its header: copy or download it again")
        return Stretch(path, LLMC_HEADER_BYTES, claimed, dtype)
    if bits not in (None, 8, 16, 32, 64):
        raise InputError("--token-bits must be 8, 16, 32 or 64")
    width = bits // 8 if bits else _width_of(path, size)
    if size % width:
        raise InputError(
            f"{path} has {size:,} bytes, which are no whole number of {8 * width}-bit tokens: see --token-bits"
        )
    return Stretch(path, 0, size // width, np.dtype(f"<u{width}"))


def _width_of(path: Path, size: int) -> int:
    """In bytes. Read too narrowly, every second number is a token's upper half, which is far smaller than its lower."""
    width = 2
    while width < 8 and size >= 2 * width and size % (2 * width) == 0:
        wide = Stretch(path, 0, size // (2 * width), np.dtype(f"<u{2 * width}")).sample()
        lower, upper = wide.view(f"<u{width}").reshape(-1, 2).max(axis=0).tolist()
        if 16 * upper >= lower:
            break
        width *= 2
    return width


class TokenFile(Dataset[tuple[Tensor, Tensor]]):
    """An item is a window of `length` tokens and, for each, the next one. An epoch is one pass over the tokens.

    `files` is one or a list. With `random_crops`, a window starts anywhere before the next one does.
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Sequence[str | os.PathLike[str] | Stretch],
        length: int,
        random_crops: bool = True,
        vocab_size: int | None = None,
    ) -> None:
        listed = [files] if isinstance(files, str | os.PathLike) else files
        self.stretches = [file if isinstance(file, Stretch) else open_tokens(Path(file)) for file in listed]
        self.length = length
        self.random_crops = random_crops
        self.vocab_size = vocab_size
        self.tokens = sum(stretch.count for stretch in self.stretches)
        windows = (-(-max(stretch.count - 1, 0) // length) for stretch in self.stretches)
        self._first_windows = [0, *accumulate(windows)]

        digest = hashlib.blake2b(repr([(one.offset, one.count, one.dtype.str) for one in self.stretches]).encode())
        add_files(digest, [stretch.path for stretch in self.stretches])
        self.fingerprint = digest.hexdigest()[:16]  # `Run` refuses a resume with another

    def __len__(self) -> int:
        return self._first_windows[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """(inputs, targets), each (length,). Beyond a file's end the inputs are 0, and the targets `PADDING`."""
        index = range(len(self))[index]
        number = bisect_right(self._first_windows, index) - 1
        stretch = self.stretches[number]
        start = (index - self._first_windows[number]) * self.length
        if self.random_crops:
            start += int(torch.randint(min(self.length, stretch.count - 1 - start), ()))
        tokens = stretch.read(start, self.length + 1).astype(np.int64)
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < (self.vocab_size or math.inf):
                raise InputError(f"{stretch.path} has the token {token:,}, beyond the vocabulary: see --vocab-size")

        inputs = np.zeros(self.length, np.int64)
        targets = np.full(self.length, PADDING, np.int64)
        inputs[: len(tokens) - 1] = tokens[:-1]
        targets[: len(tokens) - 1] = tokens[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


@dataclass(frozen=True)
class Corpus:
    """A data set's tokens, split."""

    train: list[Stretch]
    val: list[Stretch]  # the files named val, else the last twentieth of the training tokens
    test: list[Stretch]  # the files named test, else `val`
    whole: list[Stretch] | None  # all files, if none is named val or test

    @property
    def is_text(self) -> bool:
        """Whether its tokens are bytes."""
        return all(stretch.dtype.itemsize == 1 for stretch in self.train)

    def to_score(self, held_out_fingerprint: str) -> list[Stretch]:
        """For a model whose `TokenFile` of validation tokens had this fingerprint. Other data counts whole."""
        is_own = TokenFile(self.val, length=1).fingerprint == held_out_fingerprint
        return self.test if is_own or self.whole is None else self.whole

    def likely_vocab_size(self) -> int:
        """The smallest of the usual ones that holds a sample of the tokens."""
        stretches = [*self.train[:4], *self.val[:4]]
        largest = max(int(stretch.sample().max()) for stretch in stretches if stretch.count)
        if largest >= VOCABULARIES[-1]:
            raise InputError(f"{self.train[0].path} has tokens up to {largest:,}: give --token-bits, or --vocab-size")
        return next(size for size in VOCABULARIES if size > largest)


def read_corpus(path: Path, bits: int | None = None) -> Corpus:
    """A file, or a folder of them. Their names or their folders' may say train, val and test."""
    must_exist(path, "--data-dir")
    files = [path]
    if path.is_dir():
        listed = list_files(path)
        files = [file for file in listed if file.suffix.lower() in (".bin", ".npy")]
        files = files or [file for file in listed if file.suffix.lower() in TEXT_SUFFIXES]
    splits: dict[str, list[Stretch]] = {}
    for file in files:
        name = str(file.relative_to(path)) if path.is_dir() else ""
        split = next(filter(None, map(_split_in, name.split("/"))), "train")
        splits.setdefault(split, []).append(open_tokens(file, bits))

    if len(splits) == 1:  # a lone test file, say, is all that there is
        splits = {"train": splits.popitem()[1]}
    train = splits.get("train", [])
    tokens = sum(stretch.count for stretch in train)
    if tokens < 40:
        raise InputError(f"{path} has {tokens} tokens to train on: give text, or tokens in .bin or .npy files")
    val = splits.get("val")
    if val is None:
        train, val = _hold_out(train, min(round(HELD_OUT_SHARE * tokens), MOST_HELD_OUT))
    return Corpus(train, val, splits.get("test", val), splits["train"] if len(splits) == 1 else None)


def _split_in(name: str) -> str | None:
    """As in val.bin or fineweb_val_000000.bin. A text's title may hold any word, so only its last counts."""
    words = re.findall(r"[^\W\d_]+", Path(name).stem)
    is_text = name.lower().endswith(TEXT_SUFFIXES)
    return next(filter(None, map(split_named, words[-1:] if is_text else words)), None)


def _hold_out(stretches: list[Stretch], count: int) -> tuple[list[Stretch], list[Stretch]]:
    """(the rest, the last `count` tokens)."""
    rest = list(stretches)
    held_out: list[Stretch] = []
    while count >= rest[-1].count:
        count -= rest[-1].count
        held_out.insert(0, rest.pop())
    last = rest.pop()
    cut = last.count - count
    return [*rest, last.part(0, cut)], [last.part(cut, last.count), *held_out]
