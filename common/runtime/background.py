"""Writing a checkpoint in a thread while training goes on. At most one such write is under way."""

import threading
from collections.abc import Callable

_thread: threading.Thread | None = None
_errors: list[Exception] = []


def start(write: Callable[[], None]) -> None:
    """Call `write` in a thread, once the write before it has ended."""
    global _thread

    def attempt() -> None:
        try:
            write()
        except Exception as error:
            _errors.append(error)

    wait()
    _thread = threading.Thread(target=attempt, name="checkpoint writer")  # not a daemon: Python waits for it
    _thread.start()


def check() -> None:
    """Raise the error of a write that has failed. Never waits."""
    if _errors:
        raise _errors.pop()


def wait() -> None:
    """Return when no write is under way, or raise the error of the last."""
    if _thread is not None:
        _thread.join()
    check()
