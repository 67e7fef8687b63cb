"""A progress bar that also reads well in a job's log file."""

import sys
from typing import Any

from tqdm import tqdm


class Progress(tqdm):
    """tqdm on a terminal. Elsewhere a plain line, with rate and time left, every 20 seconds and at the end."""

    monitor_interval = 0  # no helper thread: loader workers are forked from this process

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        plain = {"file": _Lines(), "mininterval": 20, "miniters": 1, "ncols": 0}
        style: dict[str, Any] = {"dynamic_ncols": True} if sys.stderr.isatty() else plain
        super().__init__(*args, **(style | kwargs))


class _Lines:
    """Takes what tqdm would draw over and over, and prints each new state on a line of its own."""

    last = ""

    def write(self, text: str) -> None:
        line = text.strip()
        if line and line != self.last:
            self.last = line
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
