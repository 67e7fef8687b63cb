"""The `patterns` command: the holograms to show for a calibration, and a page that tells the lab what to do."""

import html
import shlex
from pathlib import Path
from string import Template

import torch
from torch import Tensor

from common.errors import InputError
from common.outputs import claim, leftovers
from common.runtime.files import write_json
from common.seeding import generator
from common.world import World
from data.holo.bench_folder import PLAN, BenchFolder, Setting
from data.holo.levels import levels_of
from data.holo.phase_files import Hologram
from data.images import write_image
from models.holo.bounded import nearest_on_line
from models.holo.descent import nearest_level
from models.holo.optics import size_text
from models.holo.patterns import chart, cloudy_picture, hologram_of, speckle, white_level
from models.holo.propagator import Propagator, unit_field
from pipelines.holo.bench.options import PatternsConfig
from pipelines.options import require_folder

SPECKLE_EVERY = 10
LEAST_ROI = 24  # pixels a side
PAGE = "instructions.html"


def write_patterns(cfg: PatternsConfig, world: World) -> None:
    """Write the holograms that `calibrate` needs frames of."""
    require_folder(cfg.output)
    channel = cfg.channel or "g"
    if channel == "rgb":
        raise InputError("each laser has its own calibration: run this for --channel r, g and b, each with an --output")
    optics = cfg.optics(channel, speak=world.is_main)
    if min(optics.roi) < LEAST_ROI:
        raise InputError(f"a calibration needs a --roi of at least {LEAST_ROI} pixels a side")
    levels = None if cfg.levels is None else levels_of(cfg.levels, channel)
    setting = Setting.of(optics, channel, cfg.invert, levels)
    kinds = ["chart", *("clouds" if index % SPECKLE_EVERY else "speckle" for index in range(1, cfg.count - 1)), "chart"]
    folder = BenchFolder(cfg.output, setting, {f"{index:03}": kind for index, kind in enumerate(kinds)})

    # Other patterns in the place of these would make the captures wrong, so other settings count as another input.
    made_from = (_described(cfg, setting),)
    files = [*map(folder.pattern_path, folder.patterns), *(cfg.output / name for name in (PLAN, PAGE, "expected.png"))]
    outdated = world.from_main(lambda: leftovers(set((cfg.output / "patterns").glob("[0-9]*.png")) - set(files)))
    outputs = claim(dict.fromkeys(files + outdated, made_from), cfg, world, cfg.output)
    world.print(f"{channel}: {optics}\n{cfg.count} patterns, {world}: {cfg.output / 'patterns'}")
    if cfg.dry_run:
        return

    world.from_main(lambda: outputs.discard([cfg.output / PLAN, *outdated]))  # until the last pattern is there
    propagator = Propagator(optics, world.device)
    white = white_level(propagator)
    phases = torch.tensor(setting.phases, device=world.device)

    def write_pattern(name: str) -> None:
        kind = folder.patterns[name]
        rng = generator(cfg.seed, "pattern", kind if kind == "chart" else name)
        phase = _phase_of(kind, propagator, white, rng)
        level = nearest_level(phase, phases) if levels else nearest_on_line(phase, phases)
        grey = torch.tensor(setting.greys, dtype=torch.uint8)[level.cpu()]
        Hologram(grey, optics, setting.encoding).write(folder.pattern_path(name), outputs.open)
        if name == "000":
            intensity = propagator(unit_field(phases[level])).abs().square()
            write_image(cfg.output / "expected.png", 0.6 * intensity[None] / white, outputs.open)

    world.map_items(write_pattern, list(folder.patterns), "patterns")
    if world.is_main:
        (cfg.output / "captures").mkdir(exist_ok=True)
        with outputs.open(cfg.output / PAGE) as file:
            file.write(_page(folder).encode(errors="replace"))
        write_json(cfg.output / PLAN, folder.record(), outputs.open)
        print(f"{cfg.output / PAGE} says what to do next")


def _described(cfg: PatternsConfig, setting: Setting) -> str:
    optics = setting.optics
    filters = f", filters {optics.aperture + optics.dc_stop}" if optics.aperture or optics.dc_stop else ""
    panel = f"{len(setting.greys)} levels{'' if cfg.invert else ', not inverted'}"
    return f"seed {cfg.seed}, channel {setting.channel}, {panel}, {optics}{filters}"


def _phase_of(kind: str, propagator: Propagator, white: float, rng: torch.Generator) -> Tensor:
    device = propagator.kernel.device
    if kind == "speckle":
        return speckle(propagator.slm, rng).to(device)
    target = chart(propagator.roi) if kind == "chart" else cloudy_picture(propagator.roi, rng)
    return hologram_of(target.to(device), propagator, white, rng, varied=kind == "clouds")


def _page(folder: BenchFolder) -> str:
    optics = folder.setting.optics
    sizes_mm = [f"{side * pitch / 1000:.1f}" for side, pitch in zip(optics.roi, optics.pitch, strict=True)]
    words = {
        "count": str(len(folder.patterns)),
        "last": list(folder.patterns)[-1],
        "slm": size_text(optics.slm),
        "roi": size_text(optics.roi),
        "millimetres": " x ".join(sizes_mm),
        "wavelength": f"{optics.wavelength:g}",
        "distance": f"{optics.distance:g}",
        "folder": shlex.quote(folder.path.name or "."),
    }
    template = Template(Path(__file__).with_name(PAGE).read_text())
    return template.substitute({name: html.escape(text) for name, text in words.items()})
