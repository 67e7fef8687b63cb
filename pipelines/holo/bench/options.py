"""The flags of `patterns`, `simulate` and `calibrate`."""

from dataclasses import dataclass
from pathlib import Path

from common.config import Options, RunConfig, inputs, option
from common.errors import InputError
from pipelines.holo.display import Display


@dataclass(frozen=True, kw_only=True)
class PatternsConfig(Display):
    """The flags of `patterns`."""

    MAIN_FLAGS = "output slm pitch wavelength distance channel"
    IDLE_FLAGS = "precision compile made_by skip_unreadable colour_profiles image_bits"

    output: Path = option(Path("bench"), "the bench's folder, for its patterns and their captures")
    count: int = option(64, "patterns to show", least=32, most=1000)
    invert: bool = option(True, "let the grey fall as the phase rises")
    levels: str | None = option(None, "the panel's phases, if it has few: a count, or a text file of them in radians")


@dataclass(frozen=True, kw_only=True)
class SimulateConfig(Options):
    """The flags of `simulate`."""

    MAIN_FLAGS = "seed faults show"
    IDLE_FLAGS = "device precision compile deterministic made_by skip_unreadable colour_profiles image_bits"

    folder: tuple[Path, ...] = inputs("the folder that `patterns` wrote")
    faults: float = option(1.0, "size of the bench's faults: 1 is usual, and 0 is none", least=0, most=3)
    dust: int = option(0, "specks of dust between the SLM and the picture, which no calibration fits", least=0, most=99)
    show: Path | None = option(None, "holograms, or a folder of them, to show instead of the patterns")
    output: Path | None = option(None, "folder for what --show shows (default: seen/ in the bench's folder)")

    def uses_gpu(self) -> bool:
        """The simulator is written in NumPy."""
        return False


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(RunConfig):
    """The flags of `calibrate`."""

    MAIN_FLAGS = "run_dir steps skip_unreadable"
    IDLE_FLAGS = "precision colour_profiles image_bits data_version recompute"

    folder: tuple[Path, ...] = inputs("the folder that `patterns` wrote, with the camera's frames in captures/")
    lr: float = option(1.0, "factor on the learning rates of all parts of the model", least=0)

    run_dir: Path = Path("runs/bench")
    steps: int = 600
    global_batch: int = 2
    micro_batch: int | None = 1
    log_every: int = 50
    eval_every: int = 200
    save_every: int = 200


def only_folder(folders: tuple[Path, ...]) -> Path:
    """The bench's folder, from a command's bare words."""
    if len(folders) != 1:
        raise InputError("give one folder, which `patterns` wrote; each colour has its own")
    return folders[0]
