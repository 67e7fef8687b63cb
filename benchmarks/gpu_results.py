"""What `./run gpu-check` has found so far, so that the same command goes on where it stopped."""

import hashlib
import json
import threading
from contextlib import suppress
from pathlib import Path

from common.runtime.files import write_json
from tests.jobs import PACKAGES, ROOT

# The checks that docs/testing.md's table shows as passed on a GPU. They come last, since GPU time is often short.
RESUME_AND_EVALUATE = {"resume", "resume on the CPU", "evaluate"}
PASSED_ON_A_GPU = {
    "train_ddpm.py": {"bf16", *RESUME_AND_EVALUATE},
    "run_inr_compress.py": {"bf16", *RESUME_AND_EVALUATE},
    "train_gifs.py": {"bf16", *RESUME_AND_EVALUATE},
    "train_holo.py": RESUME_AND_EVALUATE,
}


class Results:
    """The checks that have passed, in a JSON file. A pass counts only for the same machine and the same code."""

    def __init__(self, path: Path, machine: str) -> None:
        self.path = path
        self.stamp = {"machine": machine, "code": _code_digest()}
        self._passes: dict[str, dict[str, str]] = {}
        self._lock = threading.Lock()
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._passes = dict(json.loads(path.read_bytes())["passes"])

    def finding(self, script: str, check: str) -> str | None:
        """What the check found when it passed, if that still counts."""
        entry = self._passes.get(f"{script}, {check}", {})
        return entry["finding"] if self.stamp.items() <= entry.items() else None

    def has_ever_passed(self, script: str, check: str) -> bool:
        """With any code, here or on the GPU of the docs."""
        return f"{script}, {check}" in self._passes or check in PASSED_ON_A_GPU.get(script, ())

    def add(self, script: str, check: str, finding: str) -> None:
        """Record a pass at once."""
        with self._lock:
            self._passes[f"{script}, {check}"] = self.stamp | {"finding": finding}
            write_json(self.path, {"version": 1, "passes": self._passes})


def _code_digest() -> str:
    folders = [ROOT / name for name in (*PACKAGES, "examples", "benchmarks")]
    files = [*ROOT.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    return hashlib.blake2b(b"".join(file.read_bytes() for file in sorted(files)), digest_size=8).hexdigest()
