"""The `decode` command: .inr files to PNGs."""

from pathlib import Path

import torch

from common.errors import counted
from common.journal import journal
from common.outputs import claim
from common.world import World
from data.images import write_image
from data.inputs import find_inputs, readable, unique_stems
from data.inr.pictures import natural_order
from pipelines.inr.files import decode_file, match_prior
from pipelines.inr.model import LOADER, Parts, PriorFile, load_prior, priors_in, read_prior
from pipelines.inr.options import DecodeConfig, chosen
from pipelines.inr.two_scripts import prior_check
from pipelines.options import named_file


def write_decoded(cfg: DecodeConfig, world: World, parts: Parts) -> None:
    """Turn .inr files into PNGs. Every file is checked before any is decoded."""
    found = find_inputs(cfg.inputs, lambda folder: natural_order(list(folder.rglob("[!.]*.inr"))), ".inr files")
    files = list(chosen(cfg, found))
    scripts = {file.prior: file.script for file in _priors_to_try(cfg, files, parts)}
    priors = list(scripts)
    check_script = prior_check(cfg, world)
    stem_of = dict(zip(files, unique_stems(path.stem for path in files), strict=True))
    matched = readable(files, lambda path: priors.index(match_prior(path, priors)[0]), world, cfg.skip_unreadable)
    for path, index in matched:
        check_script(scripts[priors[index]], f"the prior of {path}")
    files = [path for path, _ in matched]

    output = cfg.folder("decoded") if cfg.checkpoint or cfg.run_dir else cfg.output or Path("decoded")
    only_file = named_file(cfg.output, [".png"], len(stem_of))
    if only_file:
        output = only_file.parent
    targets = {path: only_file or output / f"{stem_of[path]}.png" for path in files}
    outputs = claim({target: (path,) for path, target in targets.items()}, cfg, world)
    world.print(f"{counted(len(files), 'file')}, {world}: {only_file or output}")
    if cfg.dry_run:
        return

    def decode_one(index: int) -> None:
        path = files[index]
        write_image(targets[path], torch.from_numpy(decode_file(path, priors)), outputs.open)

    with journal(output, cfg, world, files) as once:
        world.map_items(once(decode_one), range(len(files)), "decoding")


def _priors_to_try(cfg: DecodeConfig, files: list[Path], parts: Parts) -> list[PriorFile]:
    """The one that the flags name, those that its run replaced and, with no --checkpoint, all nearby and shipped."""
    priors = []
    folders = []
    if cfg.checkpoint or cfg.run_dir:
        priors.append(load_prior(cfg.source, parts))
        folders.append(cfg.source)
    if not cfg.checkpoint:
        folders += [path.parent for path in files]
    priors += [read_prior(path, parts) for path in priors_in(folders)]
    if not cfg.checkpoint:
        priors += [read_prior(path, parts) for path in LOADER.shipped_files().values()]
    return priors
