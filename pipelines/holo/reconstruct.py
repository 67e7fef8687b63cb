"""The `reconstruct` command: simulate what phase files show. It needs no network."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from torch import Tensor

from common.errors import InputError
from common.outputs import claim
from common.world import World
from data.holo.phase_files import Encoding, Hologram, find_holograms, read_hologram
from data.images import check_images, read_image, write_image
from models.holo.optics import WAVELENGTHS, Optics
from models.holo.propagator import Propagator
from pipelines.holo.apply import as_photo
from pipelines.holo.display import default_roi
from pipelines.holo.options import ReconstructConfig

KEPT_PROPAGATORS = 12  # three colours at four distances


def write_reconstructions(cfg: ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    found = find_holograms(cfg.files, cfg.channel or "g")
    usable = set(check_images([file for _, files in found for file in files.values()], world, cfg.skip_unreadable))
    pictures = {stem: files for stem, files in found if set(files.values()) <= usable}
    output = cfg.output or Path("holograms/reconstructed")
    propagator_of = lru_cache(KEPT_PROPAGATORS)(partial(Propagator, device=world.device))

    # For each file to write: its picture, and the distance to simulate.
    jobs = {}
    for stem in pictures:
        for distance in cfg.focus or [None]:
            name = f"{stem}_recon.png" if distance is None else f"{stem}_recon_{distance:g}cm.png"
            jobs[output / name] = (stem, distance)
    paths = list(jobs)

    def holograms_of(stem: str, speak: bool = False) -> dict[str, Hologram]:
        holograms = {channel: _open_hologram(file, channel, cfg, speak) for channel, file in pictures[stem].items()}
        if len({hologram.optics.roi for hologram in holograms.values()}) > 1:
            raise InputError(f"the colours of {stem} have different ROIs: give --slm and --roi")
        return holograms

    def simulate(path: Path) -> Tensor:
        stem, distance = jobs[path]
        return as_photo(
            {channel: _amplitude(one, distance, propagator_of) for channel, one in holograms_of(stem).items()}
        )

    def shows_the_same(path: Path) -> bool:
        """Then nothing is lost, whether `generate` wrote it or a release that kept no records."""
        old = read_image(path)
        new = simulate(path).cpu().clamp(0, 1).expand(3, -1, -1)
        return old.shape == new.shape and bool((old - new).abs().mean() < 1 / 255)

    stems = list(pictures)
    world.map_items(lambda stem: len(holograms_of(stem, speak=stem == stems[0])), stems)
    claim({path: tuple(pictures[stem].values()) for path, (stem, _) in jobs.items()}, cfg, world, shows_the_same)
    world.print(f"{len(pictures)} pictures, {world}: {output}")
    if not cfg.dry_run:
        world.map_items(lambda path: write_image(path, simulate(path)), paths, "pictures")


def _open_hologram(file: Path, channel: str, cfg: ReconstructConfig, speak: bool) -> Hologram:
    """A file as its record describes it, with the flags laid over that."""
    grey, recorded = read_hologram(file, channel)
    if recorded:
        return replace(recorded, optics=cfg.optics(channel, recorded.optics), encoding=cfg.encoding(recorded.encoding))
    if cfg.distance is None:
        raise InputError(f"{file} does not record its optics: give --distance, and see --help for the others")
    guessed = Optics(WAVELENGTHS[channel], slm=grey.shape, roi=default_roi(grey.shape))
    return Hologram(grey, cfg.optics(channel, guessed, speak), cfg.encoding(Encoding()))


def _amplitude(hologram: Hologram, distance: float | None, propagator_of: Callable[[Optics], Propagator]) -> Tensor:
    """What reaches the ROI at that distance (default: the hologram's own), at the photo's exposure."""
    optics = hologram.optics if distance is None else replace(hologram.optics, distance=distance)
    propagator = propagator_of(optics)
    amplitude = propagator(hologram.field().to(propagator.kernel.device)).abs()
    if hologram.scale:
        return amplitude * hologram.scale
    white = amplitude.quantile(0.999).clamp(min=1e-6)  # without a recorded exposure, the brightest 0.1% become white
    return amplitude * (1 / white)
