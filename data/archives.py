"""Image files inside a zip, a tar or WebDataset's tar shards. Nothing is extracted to the disk."""

import tarfile
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import IO, cast

from data.array_files import reading
from data.image_trees import LABEL_FILE, class_number, sorted_by_folder, sorted_by_label_file
from data.images import SUFFIXES, Packed
from data.sources import Encoded, Layout, Source, by_split

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER_BYTES = 2**29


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
        names = _images_in_order(archive.namelist())
        if not names and any(name.endswith(".npy") for name in archive.namelist()):
            raise ValueError("it holds arrays, such as a VAE's latents, and no image files")

        tree = None
        top = names[0].partition("/")[0] + "/" if names else ""
        for folder in ("", top):
            if tree is None and folder + LABEL_FILE in archive.NameToInfo:
                contents = _zip_member(archive, folder + LABEL_FILE)
                tree = sorted_by_label_file(names, contents, f"{path}/{folder}{LABEL_FILE}", folder)
    tree = tree or sorted_by_folder(names, path, skip_top=True)

    splits = {
        split: Source.packed([path], partial(_unpack_zip, path, labels), partial(len, labels))
        for split, labels in tree.splits.items()
        if labels
    }
    return Layout("zip", splits, tree.classes)


def _zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    _check_size(name, archive.getinfo(name).file_size)
    return archive.read(name)


def _unpack_zip(path: Path, labels: Mapping[str, int | None]) -> Encoded:
    with reading(path), zipfile.ZipFile(path) as archive:
        for name, label in labels.items():
            yield Packed(f"{path}/{name}", _zip_member(archive, name)), label


# ----------------------------------------------------------------------------------------------------------------------
# Tar


def first_names(path: Path) -> list[str]:
    """Of the first files in a tar, which are enough to tell what kind it is."""
    with reading(path), tarfile.open(path) as archive:
        return [member.name for member in islice(_files(archive), 20)]


def tar_layout(path: Path) -> Layout:
    """A lone tar is a shard if it has .cls files. Otherwise its folders count, as a zip's do."""
    if any(name.endswith(".cls") for name in first_names(path)):
        return shard_layout([path])
    with reading(path), tarfile.open(path) as archive:
        names = _images_in_order(member.name for member in _files(archive))
    tree = sorted_by_folder(names, path, skip_top=True)
    splits = {
        split: Source.packed([path], partial(_unpack_tar, path, labels), partial(len, labels))
        for split, labels in tree.splits.items()
    }
    return Layout("tar", splits, tree.classes)


def shard_layout(shards: list[Path]) -> Layout:
    """WebDataset's shards, in which KEY.jpg may have a KEY.cls with its class as a number."""
    splits = {
        split: Source.packed(files, partial(_unpack_shards, files), partial(_count_shards, files))
        for split, files in by_split(shards).items()
    }
    return Layout("shards", splits)


def _files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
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
        for member in _files(archive):  # in its own order: a gzipped tar cannot be read in any other
            if member.name in labels:
                yield Packed(f"{path}/{member.name}", _tar_member(archive, member)), labels[member.name]


def _key(member: tarfile.TarInfo) -> str:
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
            for key, members in groupby(_files(archive), _key):
                count += len(_main_images(key, (member.name for member in members)))
    return count


def _unpack_shards(shards: list[Path]) -> Encoded:
    for path in shards:
        with reading(path), tarfile.open(path) as archive:
            for key, members in groupby(_files(archive), _key):
                wanted = (member for member in members if _is_image(member.name) or member.name.endswith(".cls"))
                contents = {member.name: _tar_member(archive, member) for member in wanted}
                label = None
                if f"{key}.cls" in contents:
                    text = contents[f"{key}.cls"].strip()
                    label = class_number(int(text) if text.isdigit() else text.decode(errors="replace"), key)
                for name in _main_images(key, contents):
                    yield Packed(f"{path}/{name}", contents[name]), label
