"""The `reconstruct` command: simulate what phase files show. It needs no network."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from torch import Tensor

from common.errors import InputError
from common.world import World
from data.holo.phase_files import Encoding, Hologram, find_holograms, read_hologram
from data.images import check_images, write_image
from models.holo.optics import WAVELENGTHS, Optics
from models.holo.propagator import Propagator
from pipelines.holo.apply import as_photo
from pipelines.holo.display import default_roi
from pipelines.holo.options import ReconstructConfig

KEPT_PROPAGATORS = 12  # three colours at four distances


def write_reconstructions(cfg: ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    pictures = dict(find_holograms(cfg.files, cfg.channel or "g"))
    check_images([file for files in pictures.values() for file in files.values()], world)
    output = cfg.output or Path("holograms/reconstructed")
    world.print(f"{len(pictures)} pictures, {world}: {output}")
    propagator_of = lru_cache(KEPT_PROPAGATORS)(partial(Propagator, device=world.device))
    stems = list(pictures)

    def simulate(stem: str) -> None:
        holograms = {}
        for channel, file in pictures[stem].items():
            holograms[channel] = _open_hologram(file, channel, cfg, speak=stem == stems[0])
        if len({hologram.optics.roi for hologram in holograms.values()}) > 1:
            raise InputError(f"the colours of {stem} have different ROIs: give --slm and --roi")
        if cfg.dry_run:
            return
        for distance in cfg.focus or [None]:
            planes = {channel: _amplitude(one, distance, propagator_of) for channel, one in holograms.items()}
            name = f"{stem}_recon.png" if distance is None else f"{stem}_recon_{distance:g}cm.png"
            write_image(output / name, as_photo(planes))

    world.map_items(simulate, stems, "pictures")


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
