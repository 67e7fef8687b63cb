"""`python documented.py TREE FILE` lists what that source tree's docs show: names, commands, flags and presets."""

import argparse
import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from typing import get_origin
from unittest.mock import patch

MODULE = r"(?:common|data|models|pipelines)(?:\.\w+)*"


def user_docs(tree):
    """The manual, and the template, which users are told to copy."""
    pages = [tree / "README.md", *sorted(tree.glob("docs/*.md")), *tree.glob("examples/train_template.py")]
    return "\n".join(page.read_text() for page in pages if page.name != "testing.md")


def mentions(docs):
    """(module, name) of all that the docs import, name in full, link to a file, or list beside a module."""
    for module, names in re.findall(rf"from ({MODULE}) import ([\w, ]+)", docs):
        for name in names.replace(",", " ").split():
            yield module, name
            if module == "pipelines":  # a method's API is all that its package offers
                package = importlib.import_module(f"pipelines.{name}")
                yield from ((package.__name__, offered) for offered in package.__all__)
    yield from re.findall(rf"`({MODULE})\.(\w+)", docs)
    for name, file in re.findall(r"\[`(\w+)`\]\(\.\./([\w/]+)\.py\)", docs):
        yield file.replace("/", "."), name
    for line in docs.splitlines():
        for module in re.findall(rf"`({MODULE}\.\w+)`", line):
            yield from ((module, name) for name in re.findall(r"`(?:raise )?(\w+)", line))


def parameters(function, words):
    """As "a, b=, *, c=": the names in order, which have defaults, and which are keyword-only.

    An optional one counts only if it is among the docs' `words`, or stands before one that is.
    """
    positional, by_name = [], []
    for one in inspect.signature(function).parameters.values():
        word = one.name + ("" if one.default is one.empty else "=")
        if one.kind is one.POSITIONAL_OR_KEYWORD:
            positional.append(word)
        elif one.kind is one.KEYWORD_ONLY and word.rstrip("=") in words:
            by_name.append(word)
    while positional and positional[-1].endswith("=") and positional[-1][:-1] not in words:
        positional.pop()
    return ", ".join([*positional, "*", *by_name] if by_name else positional)


def names(docs):
    """Each with its parameters, or None if it is no function. A class's members come as Class.member."""
    words = set(re.findall(r"\w+", docs))
    members = set(re.findall(r"(?:[.`]|def )([a-z]\w*)", docs))
    found = {}
    for module, name in mentions(docs):
        try:
            home = importlib.import_module(module)
            value = getattr(home, name)
        except (ImportError, AttributeError):
            continue
        is_type_alias = get_origin(value) is not None
        is_defined_here = is_type_alias or not callable(value) or value.__module__.startswith(module)
        if inspect.ismodule(value) or not (is_defined_here or name in getattr(home, "__all__", ())):
            continue
        own = {name: value}
        if inspect.isclass(value):
            own |= {f"{name}.{member}": getattr(value, member) for member in sorted(members & vars(value).keys())}
        for path, one in own.items():
            is_function = inspect.isfunction(one) or (inspect.isclass(one) and re.search(rf"\b{name}\(", docs))
            has_signature = is_function and not (inspect.isclass(one) and issubclass(one, Exception))
            found.setdefault(module, {})[path] = parameters(one, words) if has_signature else None
    return dict(sorted(found.items()))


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
    docs = user_docs(tree)
    shown_flags = {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", docs)}
    shown_words = set(re.findall(r"\w[\w-]*", docs))
    result = {"names": names(docs), "flags": {}, "presets": {}}
    for file in sorted([*tree.glob("*.py"), *tree.glob("examples/train_*.py")]):
        script = importlib.import_module(".".join(file.relative_to(tree).with_suffix("").parts))
        result["flags"][script.__name__] = {
            command: " ".join(flag for flag in taken.split() if flag in shown_flags)
            for command, taken in flags(script).items()
        }
        result["presets"][script.__name__] = " ".join(name for name in script.PRESETS if name in shown_words)
    return result


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(describe(Path(sys.argv[1])), indent=1) + "\n")
