"""From a checkpoint to a network, as every pipeline does it. The script's own builder makes the network."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.checkpoint_file import SavedCheckpoint, check_script, open_checkpoint, run_checkpoints, run_of
from common.config import Options, RunConfig, field_types
from common.errors import InputError, first_line
from common.outputs import claim
from common.runtime.devices import requested_gpus
from common.world import World
from pipelines.options import ExportConfig, named_file
from pipelines.weights_file import SUFFIX, read_weights_file, write_weights_file

Config = TypeVar("Config", bound=RunConfig)
Net = TypeVar("Net", bound=nn.Module)

# Given the script that made a checkpoint and the words that name its weights, it raises if they must not be used.
ScriptCheck = Callable[[str | None, str], None]


@dataclass(frozen=True)
class Parts:
    """What a script hands to its pipeline, so that every command uses that script's network."""

    config: type[RunConfig]  # its training config
    build_network: Callable[[Any, Any], nn.Module]  # (architecture, training config) to an untrained network


@dataclass(frozen=True, kw_only=True)
class Model:
    """A trained network, and where it came from."""

    net: Any  # frozen and in evaluation mode; `net.arch` is its architecture
    origin: str  # which weights these are, in words
    path: Path  # of their file
    run_dir: Path | None  # if it still lies in one
    training: dict[str, Any]  # its config
    saved: SavedCheckpoint | None = None  # the file's contents, unless other code wrote it


@dataclass(frozen=True)
class Loader:
    """Finds and opens the models of one method."""

    method: str  # its folder in pipelines/
    script: str  # that trains them
    shipped: str  # the name of the model that commands take by default
    key: str | None = None  # that only this method's checkpoints have in their metadata

    def shipped_files(self) -> dict[str, Path]:
        """The models that come with Quintet, by name."""
        folder = Path(__file__).parent / self.method / "weights"
        return {path.stem: path for path in sorted(folder.glob(f"*{SUFFIX}"))}

    def located(self, path: Path) -> Path:
        """The file of the shipped model that has this name, unless the path exists."""
        if path.parent == Path() and not path.exists():
            return self.shipped_files().get(path.name, path)
        return path

    def chosen(self, path: Path | None, world: World | None = None) -> Path:
        """The model that a command's flags name, or else the shipped one. Given a `world`, it then says so."""
        if path is not None:
            return self.located(path)
        if world is not None:
            world.print(f"using the shipped model, {self.shipped}; --checkpoint names another")
        return self.shipped_files()[self.shipped]

    def open(self, path: Path, check: ScriptCheck | None = None) -> SavedCheckpoint:
        """`path` is a checkpoint, an export, a shipped model's name, or a run folder: its best, else its last."""
        path = self.located(path)
        saved = read_weights_file(path) if path.suffix == SUFFIX else open_checkpoint(path)
        if self.key and self.key not in saved.metadata:
            maker = f": it was made by {saved.script}.py" if saved.script else ""
            raise InputError(f"{saved.path} is not a checkpoint of {self.script}.py{maker}")
        if check:
            check(saved.script, saved.origin)
        return saved

    def load(
        self, path: Path, architecture_of: Callable[[dict[str, Any]], Any], parts: Parts, check: ScriptCheck | None
    ) -> Model:
        """Open `path`, and build its network on the CPU. `architecture_of` reads a checkpoint's metadata."""
        saved = self.open(path, check)
        with reading_checkpoint(saved.path):
            arch = architecture_of(saved.metadata)
            cfg = stored_config(parts.config, saved.config)
            weights = saved.state["model" if "model" in saved.state else "net"]  # GVS's runs say "model"
            net: Any = trained_network(lambda: parts.build_network(arch, cfg), weights, saved.origin)
        net.arch = arch
        run_dir = run_of(saved.path)
        return Model(net=net, origin=saved.origin, path=saved.path, run_dir=run_dir, training=saved.config, saved=saved)

    def check_without(self, parts: object) -> ScriptCheck | None:
        """For the API's `load`. Without `parts`, the weights of a user's copy would get the meaning of our script's."""

        def check(maker: str | None, origin: str) -> None:
            if maker not in (None, self.script):
                problem = f"{origin}: made by {maker}.py, not {self.script}.py"
                raise InputError(f"{problem}; pass that script's PARTS as parts=")

        return None if parts else check


def made_by_this_script(cfg: Options, world: World) -> ScriptCheck:
    """For a command: it takes the checkpoints of the script that is running, and of the one that --made-by names."""
    return lambda maker, origin: check_script(maker, origin, world.script, cfg.made_by)


def export_model(load_model: Callable[..., Model], cfg: ExportConfig, world: World, parts: Parts) -> None:
    """An `export` command: write a run's network alone. `load_model` is the pipeline's."""
    if cfg.checkpoint is None:
        raise InputError("which model? Give --checkpoint")
    model = load_model(cfg.checkpoint, parts=parts, check_script=made_by_this_script(cfg, world))
    if model.saved is None:
        raise InputError(f"{cfg.checkpoint} is the original code's: share it as it is, since --checkpoint takes it")
    path = named_file(cfg.output, [SUFFIX]) or (cfg.output or model.run_dir or Path()) / f"model{SUFFIX}"
    outputs = claim({path: (model.run_dir or model.path,)}, cfg, world)
    world.print(f"{model.origin}: {path}")
    if world.is_main and not cfg.dry_run:
        alone = replace(model.saved, state={"net": model.net.state_dict()})
        write_weights_file(path, alone, parts.config, outputs.open)


@contextmanager
def reading_checkpoint(origin: object) -> Iterator[None]:
    """Metadata that makes no sense becomes one message that names the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{origin} does not fit its own architecture ({first_line(error)})") from None


def stored_config(config: type[Config], stored: Mapping[str, Any]) -> Config:
    """The training config in a checkpoint, as far as this class knows its settings."""
    known = field_types(config)
    return config(**{name: value for name, value in stored.items() if name in known})


def device_named(name: str | torch.device) -> torch.device:
    """The `device` that `load` was given, if this machine has it."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be cpu, cuda, mps, or a GPU such as cuda:1, not {name!r}") from None
    if device.type in ("cuda", "mps"):
        requested_gpus(str(device) if device.type == "cuda" else "mps")
    return device


def starting_point(cfg: RunConfig, pretrained: Any) -> Any:
    """Where a fine-tuned run finds its model. Once it has saved, the `pretrained` file may be moved or deleted."""
    return cfg.run_dir if run_checkpoints(cfg.run_dir) else pretrained


def is_training_data(data_dir: Path, training: Mapping[str, Any]) -> bool:
    """Whether a model with this training config learned from that folder. Only what it held out may then be scored."""
    return bool(training.get("data_dir")) and data_dir.resolve() == Path(training["data_dir"]).resolve()


def load_weights(net: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """`load_state_dict`, with a one-line message for the weights of another network."""
    try:
        net.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).strip().splitlines()[-1].strip()[:200]
        raise InputError(f"{origin} does not fit this script's {type(net).__name__} ({detail})") from None


def trained_network(build: Callable[[], Net], weights: Mapping[str, Tensor], origin: str) -> Net:
    """The network that `build` makes, on the CPU with these weights, frozen and in evaluation mode."""
    # A first try without memory: a file must not make us allocate a network that it only claims to hold.
    with suppress(RuntimeError):  # from a constructor that needs real values
        with torch.device("meta"):
            empty = build()
        load_weights(empty, {name: _without_memory(value) for name, value in weights.items()}, origin)

    with torch.random.fork_rng(devices=[]):  # loading a model leaves the caller's random stream alone
        net = build()
    load_weights(net, weights, origin)
    return net.eval().requires_grad_(False)


def _without_memory(value: Any) -> Any:
    return value.to("meta") if isinstance(value, Tensor) else value
