"""Image files inside a zip, a tar or WebDataset's tar shards. Nothing is extracted to the disk."""

import re
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import IO, TypeVar, cast

from common.errors import first_line
from common.runtime.reading import settings
from data.array_files import DAMAGE, reading
from data.image_sets.file_names import LABEL_FILE, class_number, sorted_by_folder, sorted_by_label_file
from data.image_sets.metadata import with_listed_classes
from data.image_sets.sources import Encoded, Layout, Members, Source, by_split, split_named
from data.images import SUFFIXES, Member, Packed

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER_BYTES = 2**29

Image = TypeVar("Image")


def _is_image(name: str) -> bool:
    """Hidden files are not, as in a folder."""
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))
    return name[name.rfind(".") :].lower() in SUFFIXES and not is_hidden


def _images_in_order(names: Iterable[str]) -> list[str]:
    """In the order that they would have in a folder."""
    return sorted(filter(_is_image, names), key=lambda name: unicodedata.normalize("NFC", name).split("/"))


def _check_size(name: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(f"its {name} claims {size:,} bytes where the limit is {MAX_MEMBER_BYTES:,}")


# ----------------------------------------------------------------------------------------------------------------------
# Zip


def zip_layout(path: Path) -> Layout:
    """It is read like the folder that it would unpack to."""
    with reading(path), zipfile.ZipFile(path) as archive:
        stored_as = {name.removeprefix("./"): name for name in archive.namelist()}

        def read(name: str) -> bytes:
            return _zip_member(archive, stored_as[name])

        names = _images_in_order(stored_as)
        if not names and any(name.endswith(".npy") for name in archive.namelist()):
            raise ValueError("it holds arrays, such as a VAE's latents, and no image files: see train_flow.py")

        tree = None
        top = names[0].partition("/")[0] + "/" if names else ""
        for folder in ("", top):
            if tree is None and folder + LABEL_FILE in stored_as:
                contents = read(folder + LABEL_FILE)
                tree = sorted_by_label_file(names, contents, f"{path}/{folder}{LABEL_FILE}", folder)
        tree = tree or with_listed_classes(sorted_by_folder(names, path, skip_top=True), stored_as, read, path)

    splits = {}
    for split, labels in tree.splits.items():
        members = {stored_as[name]: label for name, label in labels.items()}
        if members:
            splits[split] = Source.packed([path], partial(_unpack_zip, path, members), partial(len, members))
    return Layout("zip", splits, tree.classes)


def _zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    _check_size(name, archive.getinfo(name).file_size)
    return archive.read(name)


def _unpack_zip(path: Path, labels: Mapping[str, int | None]) -> Encoded:
    with reading(path), zipfile.ZipFile(path) as archive:
        for name, label in labels.items():
            try:
                file = Packed(f"{path}/{name}", _zip_member(archive, name))
            except (*DAMAGE, OSError) as error:  # the other members may be whole
                file = Packed(f"{path}/{name}", b"", damage=first_line(error))
            yield file, label


# ----------------------------------------------------------------------------------------------------------------------
# Tar


def first_names(path: Path) -> list[str]:
    """Of the first files in a tar, which are enough to tell what kind it is."""
    with reading(path), tarfile.open(path) as archive:
        return [member.name for member in islice(files_in(archive), 20)]


def holds_images(path: Path) -> bool:
    """Whether there is one among a tar's first files."""
    return any(map(_is_image, first_names(path)))


def tar_layout(path: Path) -> Layout:
    """A lone tar is a shard if it has .cls files. Otherwise its folders count, as a zip's do."""
    if any(name.endswith(".cls") for name in first_names(path)):
        return shard_layout([path])
    with reading(path), tarfile.open(path) as archive:
        members = {member.name: member for member in files_in(archive)}
        tree = sorted_by_folder(_images_in_order(members), path, skip_top=True)
        tree = with_listed_classes(tree, members, lambda name: _tar_member(archive, members[name]), path)
    splits = {
        split: Source.packed(
            [path],
            partial(_unpack_tar, path, labels),
            partial(len, labels),
            _if_plain([path], partial(_tar_members, path, labels)),
        )
        for split, labels in tree.splits.items()
    }
    return Layout("tar", splits, tree.classes)


def shard_layout(shards: list[Path]) -> Layout:
    """WebDataset's shards, in which KEY.jpg may have a KEY.cls with its class as a number; or a tar for each class."""
    class_tars = [shard for shard in shards if settings.data_version > 1 and _is_one_class(shard)]
    files_of = by_split([shard for shard in shards if shard not in class_tars])
    for shard in class_tars:
        files_of.setdefault(split_named(shard.parent.name) or "train", []).append(shard)

    classes = tuple(sorted({_stem(shard) for shard in class_tars}))
    labels = {shard: classes.index(_stem(shard)) for shard in class_tars}
    splits = {
        split: Source.packed(
            files,
            partial(_unpack_shards, files, labels),
            partial(_count_shards, files),
            _if_plain(files, partial(_shard_members, files, labels)),
        )
        for split, files in files_of.items()
    }
    return Layout("shards", splits, classes)


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def _is_one_class(path: Path) -> bool:
    """As ImageNet's n01440764.tar; or as cat.tar, if it holds the folder cat."""
    stem = _stem(path)
    if re.fullmatch(r"n[0-9]{8}", stem):
        return True
    words = re.findall(r"[^\W_]+", stem)
    if not all(word.isalpha() and not split_named(word) for word in words):
        return False
    images = list(filter(_is_image, first_names(path)))
    return bool(images) and all(name.rpartition("/")[0] == stem for name in images)


def files_in(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Its regular files, in order. It raises if the tar was cut short."""
    for member in archive:
        member.name = member.name.removeprefix("./")
        if member.isfile():
            yield member
    # A whole tar ends in zeros. tarfile takes one that was cut between two files for complete.
    stream = cast(IO[bytes], archive.fileobj)
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early; copy or download it again")


def _tar_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    _check_size(member.name, member.size)
    return cast(IO[bytes], archive.extractfile(member)).read()


def _unpack_tar(path: Path, labels: Mapping[str, int | None]) -> Encoded:
    with reading(path), tarfile.open(path) as archive:
        for member in files_in(archive):  # in its own order: a gzipped tar cannot be read in any other
            if member.name in labels:
                yield Packed(f"{path}/{member.name}", _tar_member(archive, member)), labels[member.name]


def sample_key(member: tarfile.TarInfo) -> str:
    """The files of one sample share their name up to its first dot."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _main_images(key: str, names: Iterable[str]) -> list[str]:
    """Of a sample's files. KEY.mask.png is none if there is a KEY.jpg."""
    images = list(filter(_is_image, names))
    return [name for name in images if name.rpartition(".")[0] == key] or images


def _count_shards(shards: list[Path]) -> int:
    count = 0
    for path in shards:
        with reading(path), tarfile.open(path) as archive:
            for key, members in groupby(files_in(archive), sample_key):
                count += len(_main_images(key, (member.name for member in members)))
    return count


def _unpack_shards(shards: list[Path], labels: Mapping[Path, int]) -> Encoded:
    def packed(path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Packed:
        return Packed(f"{path}/{member.name}", _tar_member(archive, member))

    return _shard_images(shards, labels, packed)


def _shard_images(
    shards: list[Path], labels: Mapping[Path, int], take: Callable[[Path, tarfile.TarFile, tarfile.TarInfo], Image]
) -> Iterator[tuple[Image, int | None]]:
    """`take` is called in the tar's own order, since a gzipped one cannot be read in any other."""
    for path in shards:
        with reading(path), tarfile.open(path) as archive:
            for key, members in groupby(files_in(archive), sample_key):
                label = labels.get(path)
                images = {}
                for member in members:
                    if _is_image(member.name):
                        images[member.name] = take(path, archive, member)
                    elif member.name == f"{key}.cls":
                        text = _tar_member(archive, member).strip()
                        label = class_number(int(text) if text.isdigit() else text.decode(errors="replace"), key)
                for name in _main_images(key, images):
                    yield images[name], label


# ----------------------------------------------------------------------------------------------------------------------
# Reading in place


def is_plain_tar(path: Path) -> bool:
    """Whether it is not compressed, whatever its name says."""
    with reading(path), suppress(tarfile.ReadError), tarfile.open(path, "r:"):
        return True
    return False


def _if_plain(tars: list[Path], members: Members) -> Members | None:
    return members if all(map(is_plain_tar, tars)) else None


def _in_place(path: Path, _archive: tarfile.TarFile, member: tarfile.TarInfo) -> Member:
    _check_size(member.name, member.size)
    return Member(path, member.offset_data, member.size, member.name)


def _tar_members(path: Path, labels: Mapping[str, int | None]) -> Iterator[tuple[Member, int | None]]:
    with reading(path), tarfile.open(path) as archive:
        for member in files_in(archive):
            if member.name in labels:
                yield _in_place(path, archive, member), labels[member.name]


def _shard_members(shards: list[Path], labels: Mapping[Path, int]) -> Iterator[tuple[Member, int | None]]:
    return _shard_images(shards, labels, _in_place)
