"""Errors that reach the user as one message, without a traceback."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType


class Failure(Exception):
    """The job cannot go on (a full disk, a diverged loss). The message names the cause and the remedy."""

    status = 1


class InputError(Failure):
    """A flag, config key or file is wrong."""

    status = 2


def warn(message: str) -> None:
    """Tell the user of something that does not stop the command."""
    print(f"warning: {message}", file=sys.stderr, flush=True)


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Like `warn`, for what may hold of every file: only a process's first message on this `topic` is shown."""
    if topic not in _warned:
        _warned.add(topic)
        warn(message)


def first_line(error: BaseException, most_characters: int = 200) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:most_characters] if lines else type(error).__name__


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """For a message: 1 image, but 1,000 images."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A hint to add to a message, if `word` is close to a known one; else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def require(module: str, package: str | None = None) -> ModuleType:
    """Import a library that only some commands need, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        if not isinstance(error, ModuleNotFoundError):  # such as a missing system library, which pip cannot bring
            raise InputError(f"{package} is installed, but does not load: {first_line(error)}") from None
        raise InputError(f"this needs {package} ({first_line(error)}): pip install {package}") from None
