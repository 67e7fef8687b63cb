"""The `simulate` command: a made-up bench shows the patterns to its camera, or shows holograms."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common.errors import InputError, counted
from common.outputs import claim
from common.world import World
from data.holo.bench_folder import BenchFolder
from data.holo.phase_files import find_holograms, frames_with
from data.images import write_image
from data.made_up.bench import SimulatedBench
from models.holo.scores import to_srgb
from pipelines.holo.bench.options import SimulateConfig, only_folder
from pipelines.options import require_folder


def write_simulation(cfg: SimulateConfig, world: World) -> None:
    """Do what a lab would with a folder of patterns. The same --seed is the same bench."""
    folder = BenchFolder.read(only_folder(cfg.folder))
    require_folder(cfg.output)
    if cfg.output and not cfg.show:
        raise InputError("--output is for --show: the patterns' frames go into captures/, beside them")
    setting = folder.setting
    if cfg.show:
        output = cfg.output or folder.path / "seen"
        found = find_holograms([cfg.show], setting.channel)
        shown = {stem: files[setting.channel] for stem, files in found if setting.channel in files}
        if not shown:
            raise InputError(f"--show {cfg.show} has no hologram for this bench's channel, {setting.channel}")
        sources = {output / f"{stem}_seen.png": tuple(frames_with(file)) for stem, file in shown.items()}
    else:
        output = folder.path / "captures"
        sources = {output / f"{name}.png": (folder.pattern_path(name),) for name in folder.patterns}
    outputs = claim(sources, cfg, world)
    world.print(f"{counted(len(sources), 'picture')} on the simulated bench {cfg.seed}: {output}")
    if cfg.dry_run:
        return

    phases = np.zeros(256)
    phases[list(setting.greys)] = setting.phases
    bench = SimulatedBench(setting.optics, cfg.seed, cfg.faults, cfg.dust, phases.tolist())

    def greys_of(file: Path) -> np.ndarray:
        grey, _ = setting.read_greys(file)
        return grey.numpy()

    def write_frame(path: Path) -> None:
        bench.rng = np.random.default_rng([cfg.seed, 1, list(sources).index(path)])  # the same on any number of ranks
        frame = Image.fromarray(bench.capture(greys_of(sources[path][0])))
        with outputs.open(path, durable=False) as file:
            frame.save(file, format="PNG", compress_level=1)

    def write_picture(path: Path) -> None:
        amplitude = np.sqrt(np.mean([bench.picture(greys_of(file)) for file in sources[path]], axis=0))
        exposed = torch.from_numpy(amplitude / np.quantile(amplitude, 0.999))
        write_image(path, to_srgb(exposed)[None], outputs.open)

    world.map_items(write_picture if cfg.show else write_frame, list(sources), "pictures")
