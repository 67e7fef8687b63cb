"""The `generate` command: photos to phase files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from common.config import convert
from common.errors import InputError, counted, warn
from common.journal import journal
from common.outputs import claim
from common.world import World
from data.depth_maps import Kind, check_proportions, find_partners, kind_by_name, nearness_of, read_map
from data.holo.phase_files import add_records, read_records
from data.images import check_images, open_rgb, upright_size
from data.inputs import find_inputs, unique_stems
from models.holo.optics import size_text
from pipelines.holo.apply import check_encoding, open_pipeline
from pipelines.holo.colours import chosen_method
from pipelines.holo.files import list_photos, plan_files
from pipelines.holo.options import GenerateConfig
from pipelines.holo.report import score_table, summary
from pipelines.loading import Parts
from pipelines.options import require_folder


def write_holograms(cfg: GenerateConfig, world: World, parts: Parts) -> None:
    """Turn photos into 8-bit phase maps, each with its simulated reconstruction."""
    require_folder(cfg.output)
    files = find_inputs(cfg.photos, list_photos, "photos")
    encoding = replace(cfg.encoding(), panel=cfg.pair("panel"))
    offset = None if cfg.offset == "auto" else convert(cfg.offset, float, "--offset, unless it is auto,")
    method = chosen_method(cfg.method, cfg)
    pipeline = open_pipeline(cfg, method.startswith("net"), world, parts)
    check_encoding(pipeline.colours[0].levels, encoding, offset)

    slm = pipeline.optics.slm
    if encoding.panel and (encoding.panel[0] < slm[0] or encoding.panel[1] < slm[1]) and world.is_main:
        warn(f"--panel crops the {size_text(slm)} hologram, and the light of the cut pixels is lost")
    run_dir = pipeline.model.run_dir if pipeline.model else None
    output = cfg.output or (run_dir / "generated" if run_dir else Path("holograms"))
    stem_of = dict(zip(files, unique_stems(file.stem for file in files), strict=True))
    files = check_images(files, world, cfg.skip_unreadable)
    stems = [stem_of[file] for file in files]
    maps = find_partners(cfg.depth, files) if cfg.depth else []
    kinds = [cfg.depth_kind or kind_by_name(path) for path in maps]
    if maps:
        world.map_items(lambda index: _check_map(maps[index], kinds[index], files[index]), range(len(maps)))
        if len(set(kinds)) > 1:
            raise InputError(f"only some maps in {cfg.depth} are named as disparities: give --depth-kind")
        meaning = "disparity, so larger is nearer" if kinds[0] == "disparity" else "depth, so larger is farther"
        world.print(f"{cfg.depth} is read as {meaning}; --depth-kind changes that")
    depth_planes = cfg.planes if maps else None
    notes = {"method": method, "fit": cfg.fit, "depth_planes": depth_planes}
    planned = world.from_main(lambda: plan_files(output, files, stems, pipeline, **notes))
    outputs = claim({path: sources for one in planned for path, sources in one.plan.items()}, cfg, world)
    read_records(output)  # so that a foreign optics.json is refused before the work
    world.print(f"{counted(len(files), 'photo')} by {method}, {world}: {output}")
    if cfg.dry_run:
        return

    def convert_photo(index: int) -> tuple[dict[str, Any], dict[str, float]]:
        file = files[index]
        result = pipeline.generate(
            open_rgb(file),
            method,
            fit=cfg.fit,
            offset=offset,
            encoding=encoding,
            depth=read_map(maps[index]) if maps else None,
            depth_kind=kinds[index] if maps else None,
            planes=cfg.planes,
            depth_range=cfg.depth_range,
        )
        return planned[index].write(result, outputs), result.scores | {"seconds": result.seconds}

    with journal(output, cfg, world, pipeline.identity, files + maps) as once:
        results = world.map_items(once(convert_photo), range(len(files)), "holograms")
    if world.is_main:
        add_records(output, {name: record for records, _ in results for name, record in records.items()})
        print(score_table(summary({method: [scores for _, scores in results]})))


def _check_map(path: Path, kind: Kind | None, photo: Path) -> None:
    """Refuse a map that cannot be used, before any hologram is made."""
    nearness = nearness_of(read_map(path), kind, path)
    rows, columns = nearness.shape
    check_proportions((columns, rows), upright_size(photo), path)
