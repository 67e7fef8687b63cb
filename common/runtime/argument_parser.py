"""The argparse parser of one command, generated from its config class. It leaves every value as text."""

import argparse
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import common
from common.config import Options, RunConfig, field_types, flag, without_none
from common.errors import InputError

Command = Callable[[Any, Any], None]  # (config, world)
METAVARS = {int: "N", float: "X", Path: "PATH"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def config_class(command: Command) -> type[Options]:
    """The class that the command's first parameter is annotated with."""
    first_parameter = next(iter(inspect.signature(command).parameters))
    return get_type_hints(command)[first_parameter]


def input_field(config: type[Options]) -> Field[Any] | None:
    """The field that takes the command line's bare words, if there is one."""
    return next((spec for spec in fields(config) if spec.metadata.get("positional")), None)


def build_parser(
    command: Command, commands: Mapping[str, Command], presets: Iterable[str], old_names: Mapping[str, str | None]
) -> argparse.ArgumentParser:
    """A parser for `command`, one of a script's `commands`. Its result holds only the flags that were given."""
    parser = _parser_with_help(command, commands)
    config = config_class(command)
    kinds = {name: without_none(kind) for name, kind in field_types(config).items()}
    main_group = parser.add_argument_group("main settings")
    own_group = parser.add_argument_group("more settings" if config.MAIN_FLAGS else "settings")
    shared_group = parser.add_argument_group("shared settings")

    idle_flags = _idle_flags(config)
    for spec in _in_help_order(config):
        group = shared_group if spec.name in field_types(RunConfig) else own_group
        if spec.name in config.MAIN_FLAGS.split():
            group = main_group
        names = ["-o", "--output"] if spec.name == "output" and "-o" not in old_names else [flag(spec.name)]
        text = argparse.SUPPRESS if spec.name in idle_flags else _help_of(spec)
        group.add_argument(*names, help=text, **_values_taken(kinds[spec.name]))
        if kinds[spec.name] is bool:
            negated = flag(f"no_{spec.name}")
            parser.add_argument(negated, dest=spec.name, action="store_const", const="false", help=argparse.SUPPRESS)

    group = main_group if issubclass(config, RunConfig) else shared_group
    group.add_argument("--config", metavar="NAME|FILE", help=f"a YAML file or a preset: {', '.join(presets)}")
    shared_group.add_argument("--set", metavar="KEY=VALUE", action="append", help="overrule any setting; repeatable")
    shared_group.add_argument("--version", action="version", version=f"Quintet {common.__version__}")
    shared_group.add_argument("-h", "--help", action="help", help="show this text")
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)  # torch.distributed.launch passes it

    for old, name in old_names.items():
        if "." in old:  # a key of a config file, not a flag
            continue
        if old in kinds:  # a shared flag that is newer than the script's table
            continue
        kind = bool if name is None else kinds.get(name, str)  # as a switch, an ignored flag takes a value or none
        destination = "config" if name == "config" else old
        parser.add_argument(flag(old), dest=destination, help=argparse.SUPPRESS, **_values_taken(kind))
    return parser


def _in_help_order(config: type[Options]) -> list[Field[Any]]:
    """The fields that are flags: the main ones as they are named, then the class's own before those of its bases."""
    names = config.MAIN_FLAGS.split() + [name for base in config.__mro__ for name in inspect.get_annotations(base)]
    by_name = {spec.name: spec for spec in fields(config) if spec is not input_field(config)}
    return [by_name[name] for name in dict.fromkeys(names) if name in by_name]


def _idle_flags(config: type[Options]) -> set[str]:
    """Those of the class and of all its bases."""
    return {name for base in config.__mro__ for name in vars(base).get("IDLE_FLAGS", "").split()}


def _examples(command: Command) -> str:
    """The lines of the script's docstring that run this command."""
    lines = (command.__globals__["__doc__"] or "").splitlines()
    return "\n".join(line for line in lines if f".py {command.__name__}" in line and line.startswith("    python "))


def _parser_with_help(command: Command, commands: Mapping[str, Command]) -> argparse.ArgumentParser:
    """The texts round the flags come from the docstrings of the script and its commands."""
    if command is next(iter(commands.values())):
        usage = "%(prog)s [command]"
        description = command.__globals__["__doc__"]
    else:
        usage = f"%(prog)s {command.__name__}"
        description = f"{inspect.getdoc(command)}\n\n{_examples(command)}".rstrip()

    inputs = input_field(config_class(command))
    if inputs:
        usage += " INPUT..."
        description = f"{description}\n\nINPUT: {inputs.metadata['help']}"

    epilog = "commands, each with its own --help:"
    for name, other in commands.items():
        summary, _, _ = (inspect.getdoc(other) or "").partition("\n")
        epilog += f"\n  {name:12} {summary}"

    return _Parser(
        usage=f"{usage} [flags]",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,  # it is listed last
    )


def _help_of(spec: Field[Any]) -> str:
    text = spec.metadata.get("help", "")
    goes_without_saying = spec.default is None or spec.default is False or spec.default == ()
    if not goes_without_saying and spec.name != "run_dir":  # whose real default is named after --config
        shown = ",".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
        text += f" (default: {shown})"
    return text.replace("%", "%%")


def _values_taken(kind: Any) -> dict[str, Any]:
    """The arguments of `add_argument` for a flag of this type."""
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if kind == tuple[Path, ...]:  # repeated, or it would swallow the inputs
        return {"action": "append", "metavar": "PATH"}
    if get_origin(kind) is tuple:
        return _values_taken(get_args(kind)[0]) | {"nargs": "+"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    return {"metavar": METAVARS.get(kind, "TEXT")}
