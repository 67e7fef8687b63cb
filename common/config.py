"""Options as dataclass fields: one declaration gives the default, the flag, the help and the checks."""

import inspect
import math
import os
import types
from collections.abc import Callable, Sequence
from dataclasses import Field, asdict, dataclass, field, fields, replace
from decimal import Decimal, InvalidOperation
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from common.errors import InputError

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
DATA_VERSION = 2  # raise it when the same files would give a run other samples or other splits


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    most: float | None = None,
    free: bool = False,
    unsets: str | None = None,
) -> Any:
    """A config field between `least` and `most`. A resumed run may change only `free` fields.

    `unsets` names a field that says the same thing in other units, so that a flag can overrule a preset.
    """
    return field(default=default, metadata={"help": help, "least": least, "most": most, "free": free, "unsets": unsets})


def inputs(help: str) -> Any:
    """A field of type tuple[Path, ...] that takes the command line's bare words."""
    return field(default=(), metadata={"help": help, "positional": True, "free": True})


def flag(name: str) -> str:
    """The flag of a field: --save-every for save_every. A short flag, such as -c, is its own name."""
    return name if name.startswith("-") else "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every command takes."""

    # For --help, as names between spaces: the fields that it opens with, and inherited ones that do nothing here.
    MAIN_FLAGS = ""
    IDLE_FLAGS = ""

    seed: int = option(0, "seed of every random draw")
    device: str = option("auto", "where to run: auto, cpu, cuda, mps, or GPU indices such as 0,1", free=True)
    procs: int | None = option(
        None, "ranks to start (default: one per GPU that the batch can feed)", least=1, most=256, free=True
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "precision of the networks; auto is bf16 on a GPU (fp16 on an old one), fp32 on CPU", free=True
    )
    compile: bool = option(False, "torch.compile the networks", free=True)
    deterministic: bool = option(False, "use only repeatable CUDA kernels, for a bit-exact resume on GPUs", free=True)
    timeout: int = option(
        1800, "seconds that a rank waits for the others in a training step", least=1, most=10**7, free=True
    )
    made_by: str | None = option(
        None, "also take checkpoints of the script with this name, as after a rename", free=True
    )
    overwrite: bool = option(False, "also replace files that this command did not write from the same input", free=True)
    skip_unreadable: bool = option(False, "leave out damaged input files instead of stopping", free=True)
    colour_profiles: bool | None = option(
        None, "convert photos from their colour profile to sRGB (default: yes; a run goes on as it began)", free=True
    )
    image_bits: int | None = option(
        None, "bits that 16-bit images really use, such as a camera's 10 or 12", least=1, most=16, free=True
    )
    dry_run: bool = option(False, "check the config and the data, print the plan and stop", free=True)

    def __init_subclass__(cls) -> None:
        """`steps: int = 500` in a subclass changes only the default: the help, the limits and `free` stay."""
        inherited = {spec.name: spec for spec in fields(cls)}
        for name in inspect.get_annotations(cls).keys() & inherited.keys() & vars(cls).keys():
            default = vars(cls)[name]
            is_slot = isinstance(default, types.MemberDescriptorType)  # in a dataclass with slots=True
            if not isinstance(default, Field) and not is_slot:
                setattr(cls, name, field(default=default, metadata=inherited[name].metadata))

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = convert(getattr(self, spec.name), field_types(type(self))[spec.name], flag(spec.name))
            _check_range(spec, value)
            object.__setattr__(self, spec.name, value)

    def uses_gpu(self) -> bool:
        """False for a command that computes on the CPU wherever it runs."""
        return True

    def most_ranks(self) -> int | None:
        """How many ranks the command can keep busy, if there is a limit."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """Plain values that YAML, JSON and a weights-only checkpoint can hold. Paths become absolute."""
        return {name: _plain(value) for name, value in asdict(self).items()}


class OnCpu(Options):
    """A base for the config of a command that has no work for a GPU."""

    IDLE_FLAGS = "seed device precision compile deterministic"

    def uses_gpu(self) -> bool:
        """So it starts one rank, not one for each GPU."""
        return False


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    """What every `train` takes."""

    MAIN_FLAGS = "data_dir run_dir steps global_batch"
    WHOLE_BATCH = False  # True in a script whose loss compares a batch's samples, so that it must never be split

    run_dir: Path = option(Path("runs/run"), "the run's folder, which may have fields: runs/{lr}-{seed}", free=True)
    branch_from: Path | None = option(None, "another run's checkpoint to go on from, with its optimiser and step")
    steps: int = option(100_000, "optimiser steps; more extends a finished run", least=1, free=True, unsets="epochs")
    epochs: float | None = option(None, "passes over the data, instead of --steps", least=1e-6, free=True)
    global_batch: int = option(128, "samples per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    batch_per_rank: int | None = option(None, "samples per step and rank, instead of --global-batch", least=1)
    micro_batch: int | None = option(
        None, "most samples in a forward pass; gradients accumulate (default: as many as fit)", least=1, free=True
    )
    max_memory: float | None = option(
        None, "GiB that a rank may plan to use (default: all that is free)", least=0.01, free=True
    )
    shard: bool = option(False, "split the weights and the optimiser's state over the ranks, with FSDP2", free=True)
    recompute: bool = option(False, "activation checkpointing: less memory, for a second forward pass", free=True)
    workers: int | None = option(None, "loader processes per rank (default: 4 with a GPU, else 0)", least=0, free=True)
    data_version: int = option(
        DATA_VERSION, "rules for reading and splitting data; a run keeps its own", least=1, most=DATA_VERSION, free=True
    )
    log_every: int = option(100, "steps between lines of metrics.jsonl", least=1, free=True)
    eval_every: int = option(5000, "steps between validations and previews", least=1, free=True)
    save_every: int = option(5000, "steps between checkpoints", least=1, free=True)
    save_minutes: float = option(30.0, "also save when the last checkpoint is this old", least=0, free=True)
    keep: int = option(3, "checkpoints to keep, besides best.pt", least=2, free=True)
    keep_every: int | None = option(None, "steps between milestones, which are never deleted", least=1, free=True)
    compile_mode: Literal["default", "reduce-overhead", "max-autotune"] = option(
        "default", "torch.compile's mode for --compile; the last two replay CUDA graphs", free=True
    )
    profile: bool = option(False, "trace a few steps with torch's profiler, and print the top operations", free=True)
    wandb: bool = option(False, "log to Weights & Biases", free=True)
    tensorboard: bool = option(False, "log to TensorBoard", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compile_mode != "default" and not self.compile:
            raise InputError(f"--compile-mode {self.compile_mode} needs --compile")

    def most_ranks(self) -> int | None:
        """Each rank needs a sample in every step."""
        return None if self.batch_per_rank else self.global_batch

    def resolved(self, items: int, ranks: int) -> Self:
        """This config with its budget in steps and its batch global, for a training set of `items`."""
        batch = self.batch_per_rank * ranks if self.batch_per_rank else self.global_batch
        if batch < ranks:
            raise InputError(f"--global-batch {batch} cannot be split over {ranks} ranks: raise it, or use fewer ranks")
        steps = math.ceil(self.epochs * items / batch) if self.epochs else self.steps
        return replace(self, steps=steps, epochs=None, global_batch=batch, batch_per_rank=None)

    def due(self, step: int, every: int) -> bool:
        """True every so many steps, and at the last."""
        return step % every == 0 or step == self.steps

    def preview_path(self, step: int) -> Path:
        """Where this step's preview picture goes."""
        return self.run_dir / "samples" / f"step_{step:08d}.png"


# The type of each field of a config class, by name.
field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def without_none(kind: Any) -> Any:
    """`int` for `int | None`; any other type as it is."""
    return get_args(kind)[0] if get_origin(kind) in (Union, types.UnionType) else kind


def convert(value: Any, kind: Any, name: str) -> Any:
    """Read text or a plain value as the type `kind`. The type decides, so `1e-4` is a float and `007` a name."""
    may_be_none = kind != without_none(kind)
    kind = without_none(kind)
    text = str(value).strip()
    says_none = value is None or (isinstance(value, str) and text.lower() in ("none", "null"))
    if may_be_none and says_none:
        return None
    if value is not None and get_origin(kind) is tuple:
        item_kind = get_args(kind)[0]
        return tuple(convert(item, item_kind, name) for item in _items(value, item_kind))

    if value is None or not text:
        raise InputError(f"{name} has no value")
    if isinstance(value, list | tuple):
        raise InputError(f"{name} takes one value, not a list")
    if kind is str:
        return str(value)
    if kind is Path:
        if not _is_path(text):
            raise InputError(f"{name} has characters that a path cannot have here; set PYTHONUTF8=1, or rename it")
        return Path(value).expanduser() if text.startswith("~/") else Path(value)
    if kind in (int, float):
        return _number(text, kind, name)
    choices = BOOLEANS if kind is bool else {choice: choice for choice in get_args(kind)}
    if text.lower() not in choices:
        expected = "true or false" if kind is bool else "one of " + ", ".join(choices)
        raise InputError(f"{name} must be {expected}, not {text[:60]!r}")
    return choices[text.lower()]


def _items(value: Any, item_kind: Any) -> Sequence[Any]:
    """A list may come as text, such as "[1, 2]" or "1 2". A path is never split."""
    if isinstance(value, list | tuple):
        return value
    if item_kind is Path:
        return [value]
    return str(value).strip().strip("[]()").replace(",", " ").split()


def _is_path(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _number(text: str, kind: type, name: str) -> Any:
    try:
        number = Decimal(text)  # exact, so that 8e5 is an int and a long seed keeps its digits
        if number.is_finite() and abs(number) < 2**64 and (kind is float or number == int(number)):
            return kind(number)
    except (InvalidOperation, ArithmeticError):
        pass
    expected = "a whole number" if kind is int else "a number such as 0.5 or 1e-4"
    raise InputError(f"{name} must be {expected}, not {text[:60]!r}")


def _check_range(spec: Field[Any], value: Any) -> None:
    if value is None:
        return
    least = spec.metadata.get("least")
    most = spec.metadata.get("most")
    items = value if isinstance(value, tuple) else [value]
    for item in items:
        if least is not None and item < least:
            raise InputError(f"{flag(spec.name)} must be at least {least}, not {item}")
        if most is not None and item > most:
            raise InputError(f"{flag(spec.name)} must be at most {most}, not {item}")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value.absolute()) if isinstance(value, Path) else value
