"""The command line of a script: `python SCRIPT [command] [flags]`, generated from each command's dataclass."""

import argparse
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from common import __version__
from common.config import BOOLEANS, Options, RunConfig, convert, field_types, flag, without_none
from common.config_file import read_config_file
from common.errors import InputError, did_you_mean, warn

Command = Callable[[Any, Any], None]  # (config, world)
Settings = Mapping[str, Any]
NUMBERS = r"[-+.,0-9eE\[\]() ]+"
Translate = Callable[[Settings, Settings], Settings]  # (one source's settings, the values from those before it)


def parse(
    commands: Sequence[Command],
    presets: Mapping[str, Settings],
    old_flags: Mapping[str, Mapping[str, str | None]] | None = None,
    argv: Sequence[str] | None = None,
    translate: Translate = lambda layer, _: layer,
    run_name: str | None = None,
) -> tuple[Command, Any]:
    """Pick the command (the first, if none is named) and build the config that its first parameter is annotated with.

    Defaults are overruled by --config, that by flags, and those by --set. `old_flags` gives, for each command, other
    spellings of its fields; one that maps to None is accepted and ignored. `translate` first rewrites those that need
    more than another name. The default run folder is runs/CONFIG/`run_name`, which the script's file name gives
    unless told: ddpm for train_ddpm.py. Bad input exits with status 2.
    """
    run_name = run_name or Path(inspect.getfile(commands[0])).stem.removeprefix("train_").removeprefix("run_")
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _parse(commands, presets, old_flags or {}, words, translate, run_name)
    except InputError as error:
        # Under torchrun and srun every rank is here. All speak: the launcher may end the others before they do.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


def _parse(
    commands: Sequence[Command],
    presets: Mapping[str, Settings],
    old_flags: Mapping[str, Mapping[str, str | None]],
    argv: list[str],
    translate: Translate,
    run_name: str,
) -> tuple[Command, Options]:
    argv = [_with_dashes(word) for word in argv]
    argv = [word for word in argv if not word.startswith("--local-rank=")]  # torch.distributed.launch puts it first
    by_name = {command.__name__: command for command in commands}
    name = argv.pop(0) if argv and not argv[0].startswith("-") else commands[0].__name__
    if name not in by_name:
        raise InputError(f"unknown command {name!r}{did_you_mean(name, by_name)}; choose from {', '.join(by_name)}")
    config = _config_class(by_name[name])
    aliases = old_flags.get(name, {})

    parser = _build_parser(by_name[name], by_name, presets, aliases)
    parsed, unknown = parser.parse_known_args(argv)
    given = vars(parsed)
    source, assignments = given.pop("config", None), given.pop("set", [])
    given.pop("local_rank", None)
    if positional := _positional(config):
        bare = _release_inputs(given, config) + [word for word in unknown if not word.startswith("-")]
        unknown = [word for word in unknown if word.startswith("-") and word != "--"]
        given |= {positional: bare} if bare else {}
    if unknown:
        raise InputError(_explain_unknown(unknown[0].partition("=")[0], name, by_name))
    for key, value in given.items():  # "1,2" "3" is three numbers
        if isinstance(value, list) and field_types(config).get(aliases.get(key) or key) != tuple[Path, ...]:
            given[key] = " ".join(value)

    from_config = dict(translate(_read_source(source, presets), {}))
    training, old_keys = _config_class(commands[0]), old_flags.get(commands[0].__name__, {})
    only_training = field_types(training).keys() - field_types(config).keys()
    if config is training or any(old_keys.get(key, key) in only_training for key in from_config):
        if "run_dir" in field_types(training):  # no time stamp: the same command must find the same folder
            from_config.setdefault("run_dir", f"runs/{Path(source).stem if source else 'default'}/{run_name}")
        if config is not training:
            from_config = _inherited(from_config, training, old_keys, config, aliases)

    values: dict[str, Any] = {}
    _apply(values, from_config, config, aliases, lambda key: f"{key} in {source}")
    _apply(values, translate(given, values), config, aliases, flag)
    assigned = dict(map(_split_assignment, assignments))
    _apply(values, translate(assigned, values), config, aliases, lambda key: f"--set {key}")
    return by_name[name], config(**values)


def _positional(config: type[Options]) -> str | None:
    return next((spec.name for spec in fields(config) if spec.metadata.get("positional")), None)


def _release_inputs(given: dict[str, Any], config: type[Options]) -> list[str]:
    """Take back the files that a switch or a list of numbers swallowed, as in `--size 64 64 photo.png`."""
    released = []
    for key, value in given.items():
        kind = without_none(field_types(config).get(key))
        if kind is bool and value.lower() not in BOOLEANS:
            released.append(value)
            given[key] = "true"
        while kind in (tuple[int, ...], tuple[float, ...]) and value[1:] and not re.fullmatch(NUMBERS, value[-1]):
            released.append(value.pop())
    return released


def _inherited(
    settings: Settings,
    training: type[Options],
    old_keys: Mapping[str, str | None],
    config: type[Options],
    aliases: Mapping[str, str | None],
) -> dict[str, Any]:
    """What another command takes from a training config: which run it is, and a base class that the two share."""
    shared = [base for base in config.__mro__ if issubclass(training, base) and not issubclass(Options, base)]
    names = {name for base in shared for name in inspect.get_annotations(base)}
    names |= {"run_dir"} & {*aliases, *field_types(config)}
    return {name: value for key, value in settings.items() if (name := old_keys.get(key, key)) in names}


def _config_class(command: Command) -> type[Options]:
    return get_type_hints(command)[next(iter(inspect.signature(command).parameters))]


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _read_source(source: str | None, presets: Mapping[str, Settings]) -> dict[str, Any]:
    if source is None:
        return {}
    if source in presets:
        return dict(presets[source])
    if not source or not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on an over-long name)
        hint = did_you_mean(source, presets)
        raise InputError(f"--config {source}{hint} is neither a file nor a preset ({', '.join(presets)})")
    return read_config_file(Path(source))


def _split_assignment(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
    return key.strip().replace("-", "_"), value


def _apply(
    values: dict[str, Any],
    layer: Settings,
    config: type[Options],
    aliases: Mapping[str, str | None],
    describe: Callable[[str], str],
) -> None:
    """Lay one source of settings over `values`."""
    kinds = field_types(config)
    keys: dict[str, str] = {}  # field -> the spelling that set it
    for key, value in layer.items():
        name = aliases.get(key, key)
        if name is None:
            warn(f"{describe(key)} is ignored: it is not needed here")
            continue
        if name not in kinds:
            raise InputError(
                f"unknown setting {describe(key)}{did_you_mean(key, [*kinds, *aliases])}; --help lists them"
            )
        if name in keys:
            raise InputError(f"{describe(keys[name])} and {describe(key)} are the same setting; keep one")
        keys[name] = key
        values[name] = convert(value, kinds[name], describe(key))
    for spec in fields(config):
        other = spec.metadata.get("unsets")
        if other and spec.name in keys and values[spec.name] is not None:
            if other in keys and values[other] is not None:
                raise InputError(f"give {describe(keys[spec.name])} or {describe(keys[other])}, not both")
            values[other] = None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def _build_parser(
    command: Command,
    commands: Mapping[str, Command],
    presets: Mapping[str, Settings],
    aliases: Mapping[str, str | None],
) -> argparse.ArgumentParser:
    is_default = command is next(iter(commands.values()))
    summaries = [f"  {name:12} {(inspect.getdoc(other) or ' ').splitlines()[0]}" for name, other in commands.items()]
    config = _config_class(command)
    words = ["[command]" if is_default else command.__name__, *["INPUT..."] * bool(_positional(config)), "[flags]"]
    parser = _Parser(
        usage=f"%(prog)s {' '.join(words)}",
        description=command.__globals__["__doc__"] if is_default else inspect.getdoc(command),
        epilog="commands, each with its own --help:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="NAME|FILE", help=f"a YAML file or a preset: {', '.join(presets)}")
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", help="overrule any setting; may be repeated")
    parser.add_argument("--version", action="version", version=f"Quintet {__version__}")
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)

    own = field_types(config).keys() - field_types(RunConfig).keys()
    groups = {True: parser.add_argument_group("settings"), False: parser.add_argument_group("shared settings")}
    kinds = {name: without_none(kind) for name, kind in field_types(config).items()}
    for spec in fields(config):
        text, default = spec.metadata.get("help", ""), spec.default
        if spec.metadata.get("positional"):
            parser.description = f"{parser.description}\n\nINPUT: {text}"
            continue
        if default not in (None, ()) and spec.name != "run_dir":
            text += f" (default: {','.join(map(str, default)) if isinstance(default, tuple) else default})"
        groups[spec.name in own].add_argument(flag(spec.name), help=text.replace("%", "%%"), **_arity(kinds[spec.name]))
        if kinds[spec.name] is bool:
            negated = flag(f"no_{spec.name}")
            parser.add_argument(negated, dest=spec.name, action="store_const", const="false", help=argparse.SUPPRESS)
    for old, name in aliases.items():
        if "." not in old:  # a dotted one is a key of a config file
            arity = _arity(kinds.get(name, str) if name else bool)
            parser.add_argument(flag(old), dest=old, help=argparse.SUPPRESS, **arity)
    return parser


def _arity(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if kind == tuple[Path, ...]:  # repeated, or it would swallow the inputs
        return {"action": "append", "metavar": "PATH"}
    if get_origin(kind) is tuple:
        return _arity(get_args(kind)[0]) | {"nargs": "+"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    return {"metavar": {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")}


def _explain_unknown(word: str, name: str, commands: Mapping[str, Command]) -> str:
    if word in commands:
        return f"the command {word} must come first, before the flags"
    flags = {other: [flag(key) for key in field_types(_config_class(run))] for other, run in commands.items()}
    owners = [other for other in flags if word in flags[other]]
    if owners:
        return f"{word} is a flag of {' and '.join(owners)}, not of {name}"
    return f"unknown argument {word}{did_you_mean(word, [*flags[name], '--config', '--set'])}; see --help"
