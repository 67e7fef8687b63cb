"""The `decode` command: .inr files to PNGs."""

from pathlib import Path

import torch

from common.errors import InputError
from common.journal import journal
from common.world import World
from data.images import open_rgb, write_image
from data.inputs import find_inputs, unique_stems
from data.inr.pictures import natural_order
from pipelines.inr.checkpoint import Parts, PriorFile, load_prior, priors_in, read_prior
from pipelines.inr.folders import SIGNATURE, decode_file, match_prior
from pipelines.inr.options import DecodeConfig, chosen
from pipelines.loading import made_by_this_script


def write_decoded(cfg: DecodeConfig, world: World, parts: Parts) -> None:
    """Turn .inr files into PNGs. Every file is checked before any is decoded."""
    found = find_inputs(cfg.inputs, lambda folder: natural_order(list(folder.rglob("[!.]*.inr"))), ".inr files")
    files = list(chosen(cfg, found))
    scripts = {file.prior: file.script for file in _priors_to_try(cfg, files, parts)}
    priors = list(scripts)
    check_script = made_by_this_script(cfg, world)
    for path in files:
        prior, _ = match_prior(path, priors)
        check_script(scripts[prior], f"the prior of {path}")

    output = cfg.folder("decoded") if cfg.checkpoint or cfg.run_dir else cfg.output or Path("decoded")
    world.print(f"{len(files)} files, {world}: {output}")
    stems = unique_stems(path.stem for path in files)
    targets = {path: output / f"{stem}.png" for path, stem in zip(files, stems, strict=True)}
    foreign = world.from_main(lambda: [target for target in targets.values() if _is_foreign(target)])
    if foreign:
        problem = f"{foreign[0]} exists and was not written by decode; it may be the original"
        raise InputError(f"{problem}. Choose another --output.")
    if cfg.dry_run:
        return

    def decode_one(index: int) -> None:
        path = files[index]
        write_image(targets[path], torch.from_numpy(decode_file(path, priors)), note=SIGNATURE)

    with journal(output, cfg, world, files) as once:
        world.map_items(once(decode_one), range(len(files)), "decoding")


def _priors_to_try(cfg: DecodeConfig, files: list[Path], parts: Parts) -> list[PriorFile]:
    """The one that the flags name, those that its run replaced and, with no --checkpoint, those beside the files."""
    priors = []
    folders = []
    if cfg.checkpoint or cfg.run_dir:
        priors.append(load_prior(cfg.source, parts))
        folders.append(cfg.source)
    if not cfg.checkpoint:
        folders += [path.parent for path in files]
    priors += [read_prior(path, parts) for path in priors_in(folders)]
    if not priors:
        raise InputError(f"which prior? There is none beside {files[0]}: give --checkpoint")
    return priors


def _is_foreign(picture: Path) -> bool:
    return picture.exists() and open_rgb(picture).info.get("quintet") != SIGNATURE
