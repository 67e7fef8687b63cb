"""The `decode` command: .inr files to PNG, WAV or .npy files."""

from pathlib import Path

from common.errors import counted
from common.journal import journal
from common.outputs import claim
from common.world import World
from data.inputs import find_inputs, readable, unique_stems
from data.inr.pictures import natural_order
from data.inr.signal_files import SUFFIX_OF, file_of
from pipelines.inr.files import decode_file, kind_of, match_prior
from pipelines.inr.model import LOADER, Parts, PriorFile, load_prior, priors_in, read_prior
from pipelines.inr.options import DecodeConfig, chosen
from pipelines.inr.two_scripts import prior_check
from pipelines.options import named_file


def write_decoded(cfg: DecodeConfig, world: World, parts: Parts) -> None:
    """Turn .inr files into what they hold. Every file is checked before any is decoded."""
    found = find_inputs(cfg.inputs, lambda folder: natural_order(list(folder.rglob("[!.]*.inr"))), ".inr files")
    files = list(chosen(cfg, found))
    scripts = {file.prior: file.script for file in _priors_to_try(cfg, files, parts)}
    priors = list(scripts)
    check_script = prior_check(cfg, world)
    stem_of = dict(zip(files, unique_stems(path.stem for path in files), strict=True))

    def look_at(path: Path) -> tuple[int, str]:
        prior, stream = match_prior(path, priors)
        return priors.index(prior), SUFFIX_OF[kind_of(stream, path)]

    matched = readable(files, look_at, world, cfg.skip_unreadable)
    suffix_of = {path: suffix for path, (_, suffix) in matched}
    for path, (index, _) in matched:
        check_script(scripts[priors[index]], f"the prior of {path}")
    files = [path for path, _ in matched]

    output = cfg.folder("decoded") if cfg.checkpoint or cfg.run_dir else cfg.output or Path("decoded")
    only_file = named_file(cfg.output, sorted(set(suffix_of.values())), len(stem_of))
    if only_file:
        output = only_file.parent
    targets = {path: only_file or output / f"{stem_of[path]}{suffix_of[path]}" for path in files}
    outputs = claim({target: (path,) for path, target in targets.items()}, cfg, world)
    world.print(f"{counted(len(files), 'file')}, {world}: {only_file or output}")
    if cfg.dry_run:
        return

    def decode_one(index: int) -> None:
        path = files[index]
        contents = file_of(decode_file(path, priors))
        with outputs.open(targets[path], durable=False) as file:
            file.write(contents)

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
