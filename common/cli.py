"""The command line of a script: `python SCRIPT [command] [flags]`, read into that command's config."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from common.checkpoint_file import run_checkpoints, run_of, step_files
from common.config import BOOLEANS, Options, RunConfig, convert, field_types, flag, without_none
from common.errors import InputError, did_you_mean, warn
from common.old_flags import OldFlags, Settings, unchanged
from common.runtime import run_folder
from common.runtime.argument_parser import Command, build_parser, config_class, input_field
from common.runtime.config_file import read_config_file
from common.runtime.files import must_exist
from common.runtime.reading import stored_reading

OldNames = Mapping[str, str | None]
NUMBERS = r"[-+.,0-9eE\[\]() ]+"  # a word that belongs to a list of numbers


def parse(
    commands: Sequence[Command],
    presets: Mapping[str, Settings],
    old_flags: Mapping[str, OldNames] | None = None,
    argv: Sequence[str] | None = None,
    run_name: str | None = None,
) -> tuple[Command, Any]:
    """Pick the command (the first, if none is named) and build the config that its first parameter is annotated with.

    Defaults are overruled by --config, that by flags, and those by --set. Bad input exits with status 2.

    `old_flags` holds the `OldFlags` of each command that has any.
    The default run folder is runs/CONFIG/`run_name`. The script's file gives that name: ddpm for train_ddpm.py.
    """
    if run_name is None:
        run_name = Path(inspect.getfile(commands[0])).stem.removeprefix("train_").removeprefix("run_")
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _parse(commands, presets, old_flags or {}, words, run_name)
    except InputError as error:
        # Under torchrun and srun every rank is here. All speak: the launcher may end the others before they do.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


def _parse(
    commands: Sequence[Command],
    presets: Mapping[str, Settings],
    old_flags: Mapping[str, OldNames],
    words: list[str],
    run_name: str,
) -> tuple[Command, Options]:
    by_name = {command.__name__: command for command in commands}
    command, words = _pick_command(words, by_name)
    config = config_class(command)
    old_names = old_flags.get(command.__name__, {})
    translate = old_names.translate if isinstance(old_names, OldFlags) else unchanged

    from_flags = _read_flags(words, command, by_name, presets, old_names)
    from_set = dict(_split_assignment(assignment) for assignment in from_flags.pop("set", []))
    source = from_flags.pop("config", None)
    if source is not None:  # the original may look for its config files in folders of its own
        source = translate({"config": source}, {})["config"]
    parent = from_set.get("branch_from", from_flags.get("branch_from"))
    if source is None and parent is not None:
        given: dict[str, Any] = {"run_dir": f"runs/default/{run_name}"}
        for settings in (from_flags, from_set):
            _apply(given, {key: settings[key] for key in settings.keys() & field_types(config)}, config, {}, flag)
        from_config = _settings_of_branch(Path(parent).expanduser(), config, given)
    else:
        from_config = dict(translate(_read_source(source, presets), {}))
    config_name = Path(source).stem if source else "default"

    # A training config names a run. Given to another command, it says which run to use.
    training = config_class(commands[0])
    training_old_names = old_flags.get(commands[0].__name__, {})
    only_training = field_types(training).keys() - field_types(config).keys()
    if config is training or any(training_old_names.get(key, key) in only_training for key in from_config):
        if "run_dir" in field_types(training):  # no time stamp: the same command must find the same folder
            from_config.setdefault("run_dir", f"runs/{config_name}/{run_name}")
        if config is not training:
            from_config = _inherited(from_config, training, training_old_names, config, old_names)

    values: dict[str, Any] = {}
    _apply(values, from_config, config, old_names, lambda key: f"{key} in {source}")
    _apply(values, translate(from_flags, values), config, old_names, flag)
    _apply(values, translate(from_set, values), config, old_names, lambda key: f"--set {key}")
    cfg = _in_its_folder(config(**values), config_name)
    if isinstance(cfg, RunConfig):
        began = _reading_when_it_began(cfg)
        cfg = replace(cfg, **{name: value for name, value in began.items() if values.get(name) is None})
    return command, cfg


def _in_its_folder(cfg: Any, config_name: str) -> Options:
    """The config, with the final name of its run's folder."""
    if not isinstance(getattr(cfg, "run_dir", None), Path):
        return cfg
    settings = {spec.name: getattr(cfg, spec.name) for spec in fields(cfg)}
    run_dir = run_folder.with_fields(cfg.run_dir, {"config": config_name} | settings)
    if isinstance(cfg, RunConfig):
        run_dir = run_folder.in_sweep(run_dir)
        if cfg.branch_from is not None and not run_checkpoints(run_dir):
            must_exist(cfg.branch_from, "--branch-from")
    return cfg if run_dir == cfg.run_dir else replace(cfg, run_dir=run_dir)


def _reading_when_it_began(cfg: RunConfig) -> dict[str, Any]:
    """A resume, and a branch, need the pixels and the splits that the run has had. A new run has no such settings."""
    for run in (cfg.run_dir if run_checkpoints(cfg.run_dir) else None, cfg.branch_from):
        folder = run and _run_folder_of(run)
        if folder:
            with suppress(InputError):  # the checkpoint's own checksums then say whether the data fits
                return stored_reading(read_config_file(folder / "config.yaml"))
    return {}


def _run_folder_of(checkpoint: Path) -> Path | None:
    """The folder with the config of this run or checkpoint, if it can be found."""
    folders = (checkpoint, run_of(checkpoint))
    return next((folder for folder in folders if folder and os.path.isfile(folder / "config.yaml")), None)  # noqa: PTH113


def _settings_of_branch(checkpoint: Path, config: type[Options], given: Settings) -> dict[str, Any]:
    """What a branch starts from, given no --config: its parent's config, less where and how that ran.

    Once the parent has gone, the branch's own config serves. The `given` flags say where that is.
    """
    folder = _run_folder_of(checkpoint)
    if folder is None:
        defaults = {"config": "default"} | {spec.name: spec.default for spec in fields(config)}
        own = run_folder.in_sweep(run_folder.with_fields(Path(given["run_dir"]), {**defaults, **given}))
        stored = read_config_file(own / "config.yaml") if _run_folder_of(own) else {}
        if stored.get("branch_from") != str(checkpoint.absolute()):
            must_exist(checkpoint, "--branch-from")
            raise InputError(f"--branch-from {checkpoint} is not in a run folder, so give its --config too")
        folder = own
    settings = _read_source(str(folder / "config.yaml"), {})
    where_and_how = ("run_dir", "device", "procs", "profile", "overwrite")
    return {name: value for name, value in settings.items() if name not in where_and_how}


def _pick_command(words: list[str], commands: Mapping[str, Command]) -> tuple[Command, list[str]]:
    """The command, and the words that follow it."""
    words = [_with_dashes(word) for word in words]
    words = [word for word in words if not word.startswith("--local-rank=")]  # torch.distributed.launch puts it first
    if not words or words[0].startswith("-"):
        return next(iter(commands.values())), words
    name = words[0]
    if name not in commands:
        raise InputError(f"unknown command {name!r}{did_you_mean(name, commands)}; choose from {', '.join(commands)}")
    return commands[name], words[1:]


def _with_dashes(word: str) -> str:
    """--a_b and --a-b are one flag."""
    if not word.startswith("--"):
        return word
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value


def _read_flags(
    words: list[str],
    command: Command,
    commands: Mapping[str, Command],
    presets: Mapping[str, Settings],
    old_names: OldNames,
) -> dict[str, Any]:
    """The text of each flag that was given."""
    config = config_class(command)
    parsed, unknown = build_parser(command, commands, presets, old_names).parse_known_args(words)
    given = vars(parsed)
    given.pop("local_rank", None)

    inputs = input_field(config)
    if inputs:
        bare_words = _release_inputs(given, config) + [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-") and word != "--"]
        if bare_words:
            given[inputs.name] = bare_words
    if unknown:
        word, _, _ = unknown[0].partition("=")
        raise InputError(_explain_unknown(word, command.__name__, commands))

    for key, value in given.items():
        is_list_of_paths = field_types(config).get(old_names.get(key) or key) == tuple[Path, ...]
        if isinstance(value, list) and key != "set" and not is_list_of_paths:
            given[key] = " ".join(value)  # "1,2" "3" is three numbers
    return given


def _release_inputs(given: dict[str, Any], config: type[Options]) -> list[str]:
    """Take back the files that a switch or a list of numbers swallowed, as in `--size 64 64 photo.png`."""
    released = []
    for key, value in given.items():
        kind = without_none(field_types(config).get(key))
        if kind is bool and value.lower() not in BOOLEANS:
            released.append(value)
            given[key] = "true"
        elif kind in (tuple[int, ...], tuple[float, ...]):
            while len(value) > 1 and not re.fullmatch(NUMBERS, value[-1]):
                released.append(value.pop())
    return released


def _explain_unknown(word: str, name: str, commands: Mapping[str, Command]) -> str:
    if word in commands:
        return f"the command {word} must come first, before the flags"
    flags = {}
    for other, command in commands.items():
        flags[other] = [flag(key) for key in field_types(config_class(command))]
    owners = [other for other in flags if word in flags[other]]
    if owners:
        return f"{word} is a flag of {' and '.join(owners)}, not of {name}"
    return f"unknown argument {word}{did_you_mean(word, [*flags[name], '--config', '--set'])}; see --help"


def _split_assignment(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
    return key.strip().replace("-", "_"), value


def _read_source(source: str | None, presets: Mapping[str, Settings]) -> dict[str, Any]:
    """The settings of the preset or file that --config names."""
    if source is None:
        return {}
    if source in presets:
        return dict(presets[source])
    if not source or not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on an over-long name)
        hint = did_you_mean(source, presets)
        raise InputError(f"--config {source}{hint} is neither a file nor a preset ({', '.join(presets)})")
    path = Path(source)
    settings = read_config_file(path)
    # A run's own config.yaml means the run that it lies in, even if the folder was copied or moved.
    if path.name == "config.yaml" and ((path.parent / "run.json").is_file() or step_files(path.parent / "checkpoints")):
        return run_folder.moved_to(path.parent, settings)
    return settings


def _inherited(
    settings: Settings,
    training: type[Options],
    training_old_names: OldNames,
    config: type[Options],
    old_names: OldNames,
) -> dict[str, Any]:
    """What another command takes from a training config: which run it is, and the fields of a base that they share."""
    names: set[str] = set()
    for base in config.__mro__:
        if issubclass(training, base) and not issubclass(Options, base):
            names.update(inspect.get_annotations(base))
    if "run_dir" in old_names or "run_dir" in field_types(config):
        names.add("run_dir")

    inherited = {}
    for key, value in settings.items():
        name = training_old_names.get(key, key)
        if name in names:
            inherited[name] = value
    return inherited


def _apply(
    values: dict[str, Any],
    settings: Settings,
    config: type[Options],
    old_names: OldNames,
    describe: Callable[[str], str],
) -> None:
    """Lay one source's settings over `values`. `describe` says, for a message, how the user wrote a key."""
    kinds = field_types(config)
    spelling: dict[str, str] = {}  # of each field that this source sets
    for key, value in settings.items():
        name = old_names.get(key, key)
        if name is None:
            warn(f"{describe(key)} is ignored: it is not needed here")
            continue
        if name not in kinds:
            hint = did_you_mean(key, [*kinds, *old_names])
            raise InputError(f"unknown setting {describe(key)}{hint}; --help lists them")
        if name in spelling:
            raise InputError(f"{describe(spelling[name])} and {describe(key)} are the same setting; keep one")
        spelling[name] = key
        values[name] = convert(value, kinds[name], describe(key))

    # --steps must overrule a preset's epochs, which say the same thing in other units.
    for spec in fields(config):
        other = spec.metadata.get("unsets")
        if other and spec.name in spelling and values[spec.name] is not None:
            if other in spelling and values[other] is not None:
                raise InputError(f"give {describe(spelling[spec.name])} or {describe(spelling[other])}, not both")
            values[other] = None
