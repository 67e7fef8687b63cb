"""Running the scripts as a user would, and showing each command first."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STOPPED = 128 + signal.SIGINT  # a script's exit status after Ctrl-C


def run(script: str, *flags: object, stop_when: Callable[[], bool] | None = None) -> str:
    """Run a script to its end, or press Ctrl-C once `stop_when` is true. Returns the command as it would be typed."""
    words = [os.path.relpath(word) if isinstance(word, Path) else str(word) for word in (ROOT / script, *flags)]
    command = shlex.join(["python", *words])
    print(f"\n$ {command}", flush=True)

    with subprocess.Popen([sys.executable, *words]) as process:
        while stop_when and process.poll() is None:
            if stop_when():
                print("\n^C  (the quickstart pressed Ctrl-C)", flush=True)
                process.send_signal(signal.SIGINT)
                break
            time.sleep(0.2)
    if process.returncode != 0 and not (stop_when and process.returncode == STOPPED):
        sys.exit(f"error: the quickstart ends here, because this failed with status {process.returncode}: {command}")
    return command
