"""From a checkpoint to a network, as every pipeline does it. The script's own builder makes the network."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.checkpoint_file import SavedCheckpoint, check_script, run_checkpoints
from common.config import Options, RunConfig, field_types
from common.errors import InputError, first_line
from common.runtime.devices import requested_gpus
from common.world import World

Config = TypeVar("Config", bound=RunConfig)
Net = TypeVar("Net", bound=nn.Module)

# Given the script that made a checkpoint and the words that name its weights, it raises if they must not be used.
ScriptCheck = Callable[[str | None, str], None]


def check_kind(saved: SavedCheckpoint, key: str, script: str) -> None:
    """Refuse a checkpoint of another method. Those of `script` and its copies have this `key` in their metadata."""
    if key not in saved.metadata:
        maker = f": it was made by {saved.script}.py" if saved.script else ""
        raise InputError(f"{saved.path} is not a checkpoint of {script}.py{maker}")


def made_by_this_script(cfg: Options, world: World) -> ScriptCheck:
    """For a command: it takes the checkpoints of the script that is running, and of the one that --made-by names."""
    return lambda maker, origin: check_script(maker, origin, world.script, cfg.made_by)


def made_by(script: str) -> ScriptCheck:
    """For `load` without `parts`, which would give the weights of a user's copy the meaning of our `script`."""

    def check(maker: str | None, origin: str) -> None:
        if maker not in (None, script):
            raise InputError(f"{origin}: made by {maker}.py, not {script}.py; pass that script's PARTS as parts=")

    return check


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
