"""A calibrated bench, and the file that --bench takes.

Version 1 of bench.safetensors holds the state dict of a `Rig`. Its metadata has "quintet", which is JSON:

    format, version   "bench", 1
    frame_size        the rows and columns of the camera's frames
    and the display as the lab stated it, as in bench.json: optics, channel, encoding, greys, phases
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from common.checkpoint_file import run_checkpoints
from common.config import flag
from common.errors import InputError, require
from common.runtime.files import Opener, digest_of, must_exist
from data.holo.bench_folder import PLAN, Setting
from models.holo.bench import Band, Bench
from models.holo.bounded import nearest_on_line
from models.holo.camera import DEGREE, Camera, exposed_like
from models.holo.on_bench import BenchPropagator
from models.holo.propagator import Propagator
from pipelines.holo.display import Display
from pipelines.loading import trained_network
from pipelines.weights_file import opened_tensors

VERSION = 1
FILE = "bench.safetensors"


class Rig(nn.Module):
    """A bench with its camera."""

    def __init__(self, bench: Bench, camera: Camera) -> None:
        super().__init__()
        self.bench = bench
        self.camera = camera

    def forward(self, levels: Tensor, frames: Tensor, band: Band) -> tuple[Tensor, Tensor, Tensor]:
        """For patterns and their frames: the predicted light, the measured one, and where that is usable.

        Each is (B, *fine roi).
        """
        measured, usable = self.camera.rectified(frames)
        predicted = self.camera.blurred(self.bench(levels, band))
        return exposed_like(measured, predicted, usable), measured, usable


@dataclass(frozen=True)
class Calibration:
    """One colour of a bench."""

    setting: Setting
    rig: Rig
    frame_size: tuple[int, ...]
    digest: str = ""  # of its file

    def propagator(self, distance: float | None = None) -> BenchPropagator:
        """To the plane that was calibrated, or to one at another `distance` in cm."""
        bench = self.rig.bench
        optics = bench.optics if distance is None else replace(bench.optics, distance=distance)
        return BenchPropagator(bench, Propagator(optics, bench.nominal.device))

    def phase_of(self, grey: Tensor, name: object) -> Tensor:
        """What the panel makes of a file's greys (..., *slm), in radians."""
        response = self.rig.bench.response()
        return response[self.setting.levels_of(grey, name).to(response.device)]

    def greys_of(self, phase: Tensor) -> Tensor:
        """The greys that come nearest to these radians: uint8, on the CPU."""
        levels = nearest_on_line(phase, self.rig.bench.response()).cpu()
        return torch.tensor(self.setting.greys, dtype=torch.uint8, device="cpu")[levels]

    def write(self, path: Path, open_file: Opener) -> None:
        """Write the file that `load_calibration` reads."""
        about = {"format": "bench", "version": VERSION, "frame_size": self.frame_size, **asdict(self.setting)}
        tensors = {name: value.cpu().contiguous() for name, value in self.rig.state_dict().items()}
        with open_file(path) as file:
            file.write(require("safetensors.torch").save(tensors, metadata={"quintet": json.dumps(about)}))


def calibrations_of(cfg: Display, paths: Sequence[Path], device: torch.device) -> dict[str, Calibration]:
    """The benches by channel. Flags may repeat their optics, but not change them."""
    calibrations = {}
    for path in paths:
        calibration = load_calibration(path, device)
        setting = calibration.setting
        if setting.channel in calibrations:
            raise InputError(f"two of the benches are for channel {setting.channel}: give one for each colour")
        calibrations[setting.channel] = calibration

        asked = asdict(cfg.optics(setting.channel, setting.optics))
        for name, value in asdict(setting.optics).items():
            if asked[name] != value:
                raise InputError(f"--bench {path} brings its own {flag(name)}, {value}: leave that flag out")
        if getattr(cfg, "lut", None) or getattr(cfg, "invert", None) not in (None, setting.encoding.inverted):
            raise InputError("a --bench knows the phase of each grey: leave out --lut and --invert")

    lacking = [channel for channel in cfg.channel or "" if channel not in calibrations]
    if calibrations and lacking:
        raise InputError(f"no --bench is for channel {lacking[0]}: calibrate each laser, and repeat the flag")
    return calibrations


def load_calibration(path: Path, device: torch.device | str = "cpu") -> Calibration:
    """`path` is the run folder of a `calibrate`, or the file in it. The rig is frozen."""
    path = _file_in(path)
    with opened_tensors(path, "bench", VERSION, "is not a bench that `calibrate` wrote") as (about, weights):
        setting = Setting.from_record(about)
        frame_size = tuple(map(int, about["frame_size"]))

        def build() -> Rig:
            mapping = torch.zeros(2, DEGREE + 1, DEGREE + 1)
            camera = Camera(setting.optics.roi, mapping, black=0, white=1)
            return Rig(Bench(setting.optics, torch.tensor(setting.phases)), camera)

        rig = trained_network(build, weights, str(path))
    return Calibration(setting, rig.to(device), frame_size, str(digest_of(path)))


def _file_in(path: Path) -> Path:
    must_exist(path, "--bench")
    if not path.is_dir():
        return path
    if (path / FILE).exists():
        return path / FILE
    if (path / PLAN).exists():
        raise InputError(f"--bench {path} holds patterns: run `calibrate {path}`, and give the --run-dir of that")
    advice = (
        "if it is a calibration's, repeat that command to finish it" if run_checkpoints(path) else "see `calibrate`"
    )
    raise InputError(f"--bench {path} has no {FILE}: {advice}")
