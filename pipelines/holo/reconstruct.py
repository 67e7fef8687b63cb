"""The `reconstruct` command: simulate what phase files show. It needs no network."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from common.errors import InputError, counted
from common.outputs import Outputs, claim, written_from
from common.runtime.output_records import Sources
from common.world import World
from data.holo.phase_files import Encoding, Hologram, find_holograms, frames_with, read_hologram
from data.images import check_images, read_image, write_image
from data.images.grids import write_gif
from models.holo.descent import seen_amplitude
from models.holo.on_bench import BenchPropagator
from models.holo.optics import WAVELENGTHS, Optics
from models.holo.propagator import Propagator
from pipelines.holo.apply import as_photo
from pipelines.holo.bench.calibration import Calibration, calibrations_of
from pipelines.holo.display import default_roi
from pipelines.holo.options import ReconstructConfig
from pipelines.options import require_folder

KEPT_PROPAGATORS = 12  # three colours at four distances
KEPT_BENCH_PROPAGATORS = 3  # each is five times as large


def write_reconstructions(cfg: ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    calibrations = calibrations_of(cfg, cfg.bench, world.device)
    found = find_holograms(cfg.files, cfg.channel or "".join(calibrations) or "g")
    sources = {stem: [frame for file in files.values() for frame in frames_with(file)] for stem, files in found}
    usable = set(check_images([file for files in sources.values() for file in files], world, cfg.skip_unreadable))
    pictures = {stem: files for stem, files in found if set(sources[stem]) <= usable}
    require_folder(cfg.output)
    output = cfg.output or Path("holograms/reconstructed")

    @lru_cache(KEPT_BENCH_PROPAGATORS if calibrations else KEPT_PROPAGATORS)
    def propagator_of(optics: Optics, channel: str) -> Propagator:
        return calibrations[channel].propagator(optics.distance) if calibrations else Propagator(optics, world.device)

    def amplitude_of(hologram: Hologram, channel: str, distance: float | None) -> Tensor:
        optics = hologram.optics if distance is None else replace(hologram.optics, distance=distance)
        return _amplitude(hologram, propagator_of(optics, channel), calibrations.get(channel), world.device)

    def holograms_of(stem: str, speak: bool = False) -> dict[str, Hologram]:
        files = pictures[stem].items()
        holograms = {channel: _open_frames(file, channel, cfg, calibrations, speak) for channel, file in files}
        if len({hologram.optics.roi for hologram in holograms.values()}) > 1:
            raise InputError(f"the colours of {stem} have different ROIs: give --slm and --roi")
        return holograms

    stems = list(pictures)

    def own_planes(stem: str) -> tuple[float, ...]:
        return next(iter(holograms_of(stem, speak=stem == stems[0]).values())).planes

    jobs: dict[Path, tuple[str, float | None]] = {}  # for each PNG to write: its picture, and the distance to simulate
    sweeps: dict[Path, list[Path]] = {}  # for each GIF: its PNGs
    for stem, planes in zip(stems, world.map_items(own_planes, stems), strict=True):
        stack = {output / f"{stem}_recon_{distance:g}cm.png": (stem, distance) for distance in cfg.focus or planes}
        jobs.update(stack)
        if not stack:
            jobs[output / f"{stem}_recon.png"] = (stem, None)
        if len(stack) > 1:
            sweeps[output / f"{stem}_sweep.gif"] = list(stack)

    def simulate(path: Path) -> Tensor:
        stem, distance = jobs[path]
        return as_photo({channel: amplitude_of(one, channel, distance) for channel, one in holograms_of(stem).items()})

    plan = {path: tuple(sources[stem]) for path, (stem, _) in jobs.items()}
    plan |= {path: plan[stack[0]] for path, stack in sweeps.items()}
    outdated = world.from_main(lambda: _earlier_pictures(output, {stem: tuple(sources[stem]) for stem in stems}))
    outputs = claim(plan | outdated, cfg, world)
    world.print(f"{counted(len(pictures), 'picture')}, {world}: {output}")
    if not cfg.dry_run:
        world.from_main(lambda: outputs.discard(outdated))
        world.map_items(lambda path: write_image(path, simulate(path), outputs.open), list(jobs), "pictures")
        world.map_items(lambda path: _write_sweep(path, sweeps[path], outputs), list(sweeps))


def _earlier_pictures(output: Path, sources: dict[str, Sources]) -> dict[Path, Sources]:
    """What this command made of the same holograms before, perhaps at other distances."""
    by_stem = defaultdict(list)
    for file in output.glob("*"):
        # STEM_recon.png, STEM_recon_20cm.png or STEM_sweep.gif
        named = re.fullmatch(r"(.*)_(?:recon(?:_[-+.0-9e]+cm)?\.png|sweep\.gif)", file.name, re.DOTALL)
        if named:
            by_stem[named[1]].append(file)
    return {
        file: sources[stem] for stem in by_stem.keys() & sources for file in written_from(sources[stem], by_stem[stem])
    }


def _write_sweep(path: Path, stack: list[Path], outputs: Outputs) -> None:
    """Through the focal stack and back again."""
    frames = torch.stack([(255 * read_image(file)).round().byte() for file in stack])
    write_gif(path, torch.cat([frames, frames[1:-1].flip(0)]), outputs.open, seconds=4, is_loop=True)


def _open_frames(
    file: Path, channel: str, cfg: ReconstructConfig, calibrations: Mapping[str, Calibration], speak: bool
) -> Hologram:
    """One colour's hologram, with all its frames."""
    if not calibrations:
        frames = [_open_hologram(frame, channel, cfg, speak and frame == file) for frame in frames_with(file)]
    elif channel in calibrations:
        frames = [_open_for_bench(frame, calibrations[channel]) for frame in frames_with(file)]
    else:
        raise InputError(f"{file} is of channel {channel}, and no --bench is: repeat the flag")
    if len({(frame.grey.shape, frame.optics, frame.encoding) for frame in frames}) > 1:
        raise InputError(f"the frames beside {file} differ in their size or optics: generate them again")
    return replace(frames[0], grey=torch.stack([frame.grey for frame in frames]))


def _open_hologram(file: Path, channel: str, cfg: ReconstructConfig, speak: bool) -> Hologram:
    """A file as its record describes it, with the flags laid over that."""
    grey, recorded = read_hologram(file, channel)
    if recorded and recorded.bench:
        raise InputError(f"{file} was made for a calibrated bench: give that as --bench")
    if recorded:
        optics = cfg.optics(channel, recorded.optics)
        planes = tuple(plane - recorded.optics.distance + optics.distance for plane in recorded.planes)
        return replace(recorded, optics=optics, encoding=cfg.encoding(recorded.encoding), planes=planes)
    if cfg.distance is None:
        raise InputError(f"{file} does not record its optics: give --distance, and see --help for the others")
    guessed = Optics(WAVELENGTHS[channel], slm=grey.shape, roi=default_roi(grey.shape))
    return Hologram(grey, cfg.optics(channel, guessed, speak), cfg.encoding(Encoding()))


def _open_for_bench(file: Path, calibration: Calibration) -> Hologram:
    """Any file's greys, with the bench's optics."""
    setting = calibration.setting
    grey, recorded = setting.read_greys(file)
    scale = recorded.scale if recorded and recorded.bench == calibration.digest else 0.0
    return Hologram(grey, calibration.rig.bench.optics, setting.encoding, scale, recorded.planes if recorded else ())


def _amplitude(
    hologram: Hologram, propagator: Propagator, calibration: Calibration | None, device: torch.device
) -> Tensor:
    """What reaches the ROI, at the photo's exposure."""
    if calibration and isinstance(propagator, BenchPropagator):
        phases = calibration.phase_of(hologram.grey, "the hologram")
        amplitude = torch.stack([propagator.amplitude(phase) for phase in phases]).square().mean(0).sqrt()
    else:
        arrived = propagator(hologram.field().to(device))
        amplitude = seen_amplitude(arrived, arrived.shape[-2:])
    if hologram.scale:
        return amplitude * hologram.scale
    white = amplitude.quantile(0.999).clamp(min=1e-6)  # without a recorded exposure, the brightest 0.1% become white
    return amplitude * (1 / white)
