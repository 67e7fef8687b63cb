"""What `./run gpu-check` has found so far, so that the same command goes on where it stopped."""

import hashlib
import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch

import common
from common.runtime.files import write_json, write_text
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
        self._lines: list[str] = []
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

    def say(self, line: str) -> None:
        """Print a check's outcome, and keep it for the report."""
        self._lines.append(line)
        print(line, flush=True)

    def write_report(self, cards: int) -> Path:
        """A text file beside the results, for a user to send. It names no folder and no host."""
        facts = [f"Quintet {common.__version__}, code {self.stamp['code']}", f"{cards} x {self.stamp['machine']}"]
        if torch.cuda.device_count():
            facts.append(f"CUDA {torch.version.cuda}, NCCL {torch.cuda.nccl.version()}")
            for query in (["--query-gpu=name,driver_version,memory.total", "--format=csv"], ["topo", "-m"]):
                with suppress(OSError, subprocess.SubprocessError):
                    facts.append(
                        subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, timeout=20).stdout
                    )
        text = "\n".join([*facts, "", *self._lines, ""])
        for private, word in {
            ROOT: "QUINTET",
            sys.prefix: "VENV",
            sys.base_prefix: "PYTHON",
            Path.home(): "HOME",
        }.items():
            text = text.replace(f"{private}/", f"{word}/")
        path = self.path.with_suffix(".txt")
        write_text(path, re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", text))
        return path


def _code_digest() -> str:
    folders = [ROOT / name for name in (*PACKAGES, "examples", "benchmarks")]
    files = [*ROOT.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    return hashlib.blake2b(b"".join(file.read_bytes() for file in sorted(files)), digest_size=8).hexdigest()
