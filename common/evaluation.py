"""The flags and files of an `evaluate` command: which checkpoint to read, and where its scores go."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from common.checkpoint_file import check_script, checkpoint_name, open_checkpoint, run_of
from common.config import Options, RunConfig, field_types, option
from common.errors import InputError
from common.outputs import Outputs, claim
from common.runtime import reading
from common.runtime.files import write_json
from common.world import World

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class SavedRun(Generic[Config]):
    """A checkpoint, as it was read."""

    path: Path
    step: int
    config: Config  # that it was trained with
    metadata: dict[str, Any]
    state: dict[str, Any]  # a state dict for each object, under the name that `Run` was given
    outputs: Outputs  # its eval.json


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Options):
    """What every `evaluate` takes. A script may add fields in a subclass."""

    MAIN_FLAGS = "checkpoint data_dir output"

    checkpoint: Path | None = option(None, "a checkpoint, or a run folder: its best checkpoint, else its last")
    run_dir: Path | None = option(None, "a run folder, used if there is no --checkpoint")
    data_dir: Path | None = option(None, "data to score on (default: what was held out in training)")
    output: Path | None = option(None, "folder to write eval.json to (default: the run's folder)")
    batch_size: int = option(64, "samples in a forward pass on each rank", least=1)
    workers: int | None = option(None, "loader processes per rank (default: 4 with a GPU, else 0)", least=0)

    def load_checkpoint(self, config_class: type[Config], world: World) -> SavedRun[Config]:
        """Read the checkpoint that the flags name. `config_class` is the script's training config.

        Call it on all ranks. It also makes sure that eval.json may be written.
        """
        path = self.checkpoint or self.run_dir
        if path is None:
            raise InputError("which model? Give --checkpoint, for example a run's folder")
        checkpoint = open_checkpoint(path)
        check_script(checkpoint.script, checkpoint.path, world.script, self.made_by)
        unknown = sorted(checkpoint.config.keys() - field_types(config_class).keys())
        if unknown:
            problem = f"{checkpoint.path} has the setting {unknown[0]}, which this script lacks"
            raise InputError(f"{problem}: use the one that made it")
        config = config_class(**checkpoint.config)
        if self.data_dir is None:
            reading.settings.as_in_training(self, checkpoint.config)
        data = self.data_dir or getattr(config, "data_dir", None) or "the built-in data"
        sources = (run_of(checkpoint.path) or checkpoint.path, data)
        outputs = claim({self._eval_json(checkpoint.path): sources}, self, world)
        return SavedRun(checkpoint.path, checkpoint.step, config, checkpoint.metadata, checkpoint.state, outputs)

    def write_scores(self, saved: SavedRun[Any], scores: dict[str, Any], **details: Any) -> None:
        """Write eval.json and print the scores. Call it on rank 0. `details` become further keys of the file."""
        path = self._eval_json(saved.path)
        weights = f"{checkpoint_name(saved.path)}, step {saved.step}"
        write_json(path, {"version": 1, "weights": weights, "scores": scores, **details}, saved.outputs.open)
        print(f"{weights}: {path}")
        for name, score in scores.items():
            print(f"  {name}: {score}")

    def _eval_json(self, checkpoint: Path) -> Path:
        return (self.output or run_of(checkpoint) or Path()) / "eval.json"
