"""Stop signals. They end a command at once, until training defers them to the end of the step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

REQUEUE = (signal.SIGUSR1, signal.SIGUSR2)  # SLURM's warning that time is nearly up
STOP = (signal.SIGINT, signal.SIGTERM, *REQUEUE)

_received = 0
_deferred = False


class Stopped(BaseException):
    """A signal ended the command before its work was done. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, number: int, progress: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(number).name} before finishing{progress}")
        self.number = number
        self.status = 128 + number


def install(second_interrupt_exits: bool) -> None:
    """Handle the stop signals. Only a lone process can tell a second Ctrl-C: launchers forward a copy of the first."""

    def handle(number: int, _frame: FrameType | None) -> None:
        global _received, _deferred
        if second_interrupt_exits and number == _received == signal.SIGINT:
            os._exit(128 + number)
        if not _received or number not in REQUEUE:  # a cancelled job must not requeue itself
            _received = number
        if not _deferred:
            _deferred = True  # a further signal must not interrupt the way out
            raise Stopped(number)

    for number in STOP:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)  # launchers hold them back while Python starts


def defer() -> None:
    """From now on only note a signal: the caller polls `received`, and saves before it stops."""
    global _deferred
    _deferred = True


def received() -> int:
    """The number of the stop signal that has arrived, or 0."""
    return _received


@contextmanager
def blocked() -> Iterator[None]:
    """Hold the stop signals back. A process that is started meanwhile inherits them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with_parent(parent: int, seconds_to_save: float = 0) -> None:
    """Leave no orphan: a parent that gets SIGKILL cannot end its children, so they watch it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        if seconds_to_save:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(seconds_to_save)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def shield_loader_worker(_worker: int) -> None:
    """Keep a worker alive when the whole job is signalled, or its rank would raise before it has saved.

    The worker was started with the stop signals blocked. Only a SIGTERM from its rank, torch's way to end it, counts.
    """
    parent = os.getppid()
    exit_with_parent(parent)
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        return

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()
