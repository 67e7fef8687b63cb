"""`python interface.py TREE FILE` writes what programs may rely on in that source tree: its names and its flags."""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

PACKAGES = ("common", "data", "models", "pipelines")


def parameters(function):
    """As "a, b=, *, c=": the names in order, which have defaults, and which are keyword-only."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words.append(stars + parameter.name + ("" if parameter.default is parameter.empty else "="))
    return ", ".join(words)


def defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((part.id, None) for part in ast.walk(target) if isinstance(part, ast.Name))


def public_names(module):
    """Each with its parameters, or None if it is a value. A class's methods come as Class.method."""
    names = {}
    for name, node in defined_names(ast.parse(inspect.getsource(module)).body):
        if name.startswith("_"):
            continue
        names[name] = None
        if node is not None:
            with suppress(ValueError):  # an exception class has no signature
                names[name] = parameters(getattr(module, name))
        for member in node.body if isinstance(node, ast.ClassDef) else []:
            if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                method = getattr(getattr(module, name), member.name)
                names[f"{name}.{member.name}"] = parameters(method) if callable(method) else None
    return names


class Built(Exception):
    """Carries the parser out, before it parses."""


def parser_of(script, *words):
    def stop(parser, *_):
        raise Built(parser)

    with patch.object(argparse.ArgumentParser, "parse_known_args", stop), patch.object(sys, "argv", ["script", *words]):
        try:
            script.main()
        except Built as built:
            return built.args[0]


def flags(script):
    """For each command, every flag that it takes, the hidden ones too."""
    commands = re.findall(r"(?m)^  ([a-z]+)", parser_of(script).epilog)
    return {command: " ".join(sorted(parser_of(script, command)._option_string_actions)) for command in commands}


def describe(tree):
    scripts = [importlib.import_module(file.stem) for file in sorted(tree.glob("*.py"))]
    files = sorted(file.relative_to(tree) for package in PACKAGES for file in tree.glob(f"{package}/**/*.py"))
    modules = [
        importlib.import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__")) for file in files
    ]
    return {
        "names": {module.__name__: public_names(module) for module in modules + scripts},
        "flags": {script.__name__: flags(script) for script in scripts},
        "presets": {script.__name__: " ".join(script.PRESETS) for script in scripts},
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(describe(Path(sys.argv[1])), indent=1) + "\n")
