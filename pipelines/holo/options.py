"""The flags of `generate`, `reconstruct` and `evaluate`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from common.config import inputs, option
from data.depth_maps import Kind
from data.holo.phase_files import MOST_FRAMES, Encoding, read_lut
from pipelines.holo.display import Display
from pipelines.holo.scene import PLANES

SHIPPED = "any-display-v1"
MethodName = Literal["net", "net+sgd", "double-phase", "gs", "sgd", "robust"]
Fitting = Literal["cover", "contain", "crop"]
FITTING = "how a photo fills the ROI: cover resizes and crops it; contain adds black bars; crop keeps its pixels"


@dataclass(frozen=True, kw_only=True)
class FileOptions(Display):
    """Where phase maps go, and how they are encoded."""

    output: Path | None = option(None, "folder to write to (default: the run's folder, else holograms/)")
    invert: bool | None = option(None, "let the grey fall as the phase rises (default: yes)")
    lut: Path | None = option(None, "a text file with the panel's grey for each of the 256 phase levels")
    bench: tuple[Path, ...] = option(
        (), "the run folder of a `calibrate`, which brings its optics; repeat the flag to give each colour its own"
    )

    def encoding(self, base: Encoding = Encoding()) -> Encoding:  # noqa: B008 (it is frozen)
        """`base` with the flags laid over it."""
        inverted = base.inverted if self.invert is None else self.invert
        lut = read_lut(self.lut) if self.lut else base.lut
        return replace(base, inverted=inverted, lut=lut)


@dataclass(frozen=True, kw_only=True)
class MethodOptions(FileOptions):
    """How phases are found."""

    checkpoint: tuple[Path, ...] = option(
        (), f"a network's run folder, checkpoint or export, or {SHIPPED}; repeat the flag to give each colour its own"
    )
    run_dir: Path | None = option(None, "a run folder, used if it has been trained and there is no --checkpoint")
    ideal: bool = option(False, "aim at an ideal panel, as papers do: the default method is then the shipped network")
    iterations: int | None = option(
        None, "steps of a method (default: robust 24-72, sgd 200, gs 100, net+sgd 10; --no-tuned 500)", least=0
    )
    tuned: bool = option(True, "use our settings for gs and sgd; --no-tuned takes those of Peng et al. 2020")
    levels: str | None = option(None, "the panel's phases: a count of even ones, or a text file of them in radians")
    frames: int = option(1, "holograms of each colour that are shown in turn", least=1, most=MOST_FRAMES)
    settle: int | None = option(
        None, "steps of sgd for --levels, --frames or a network's --depth (default: 10 to 60)", least=0
    )


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(MethodOptions):
    """The flags of `generate`."""

    MAIN_FLAGS = "output slm pitch distance channel bench checkpoint"

    output: Path | None = option(None, "folder to write to (default: holograms/, or generated/ in the run's folder)")
    photos: tuple[Path, ...] = inputs("photos, or folders of them")
    method: MethodName | None = option(
        None, "how to find the phase (default: robust; net with --ideal or --checkpoint; sgd with --bench)"
    )
    fit: Fitting = option("cover", FITTING)
    offset: str = option("0", "radians to add to the phase, or auto: what leaves the fewest 2 pi jumps")
    panel: tuple[int, ...] | None = option(None, "rows and columns to pad the phase files to", least=8, most=8192)
    depth: Path | None = option(None, "a depth map (PNG, PFM or npy), or a folder of them, named like the photos")
    depth_kind: Kind | None = option(
        None, "depth: larger is farther; disparity: larger is nearer (default: disparity if the name has disp)"
    )
    planes: int = option(PLANES, "planes that the parts of a --depth picture come into focus on", least=2, most=32)
    depth_range: float | None = option(None, "cm from the farthest plane to the nearest (default: 4% of --distance)")


@dataclass(frozen=True, kw_only=True)
class ReconstructConfig(FileOptions):
    """The flags of `reconstruct`."""

    MAIN_FLAGS = "output focus bench"
    IDLE_FLAGS = "seed compile made_by colour_profiles"

    output: Path | None = option(None, "folder to write to (default: holograms/reconstructed/)")
    files: tuple[Path, ...] = inputs("phase maps, or folders of them. Ours know their optics; others need the flags")
    focus: tuple[float, ...] = option((), "distances in cm for a focal stack (default: a hologram's own planes)")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(MethodOptions):
    """The flags of `evaluate`."""

    MAIN_FLAGS = "checkpoint data_dir methods count output bench"
    IDLE_FLAGS = "ideal"

    data_dir: Path | None = option(None, "photos to score: test split, else val, else all (default: those held out)")
    count: int | None = option(None, "photos to score, from the first on (default: all)", least=1)
    methods: tuple[MethodName, ...] | None = option(None, "methods to score (default: all)")
    fit: Fitting | None = option(None, f"{FITTING} (default: as in training)")
    save_all: bool = option(False, "also write each photo's phase and reconstruction, in a folder for each method")
