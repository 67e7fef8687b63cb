"""Choosing a rank's device and precision, making sure that it works, and setting torch up for it."""

import ctypes
import importlib
import multiprocessing
import os
import platform
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from common.config import Options
from common.errors import InputError, first_line

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def requested_gpus(device: str) -> list[int]:
    """The CUDA GPUs that --device asks for; none for the CPU and for mps. Does not initialise CUDA."""
    device = device.strip().lower()
    if device == "cpu":
        return []
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device mps: this torch has no Metal device. Use --device cpu.")
        return []
    if device not in ("auto", "cuda") and not re.fullmatch(r"(cuda:)?[0-9]{1,4}( *, *[0-9]{1,4})*", device):
        raise InputError(f"--device must be auto, cpu, cuda, mps, or GPU indices such as 0,1, not {device!r}")
    visible = torch.cuda.device_count()
    gpus = [int(index) for index in re.findall(r"[0-9]+", device)] or list(range(visible))
    if device != "auto" and (not gpus or max(gpus) >= visible):
        raise InputError(f"--device {device}: torch sees {visible} GPUs here. Check nvidia-smi, or use --device cpu.")
    return gpus


def gpu_of_rank(gpus: list[int], local_rank: int) -> torch.device:
    """The device of this machine's rank number `local_rank`: the CPU if there are no `gpus`."""
    if not gpus:
        return torch.device("cpu")
    if local_rank >= len(gpus):
        raise InputError(f"more ranks than GPUs on this machine, which has {len(gpus)} to use: start one rank per GPU")
    return torch.device("cuda", gpus[local_rank])


def resolve_precision(precision: str, device: torch.device) -> str:
    """What --precision means on this device: fp32, bf16 or fp16."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def allowed_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def configure_torch(cfg: Options, device: torch.device, local_ranks: int) -> None:
    """Set this rank's threads and its GPU's switches. `local_ranks` ranks share this rank's cores."""
    threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # OpenMP allows a list
    if threads:
        torch.set_num_threads(max(int(threads), 1) if threads.isdecimal() else 1)
    elif local_ranks > 1:  # ranks that each take every core are about three times slower
        torch.set_num_threads(max(len(allowed_cores()) // local_ranks, 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not cfg.deterministic
        torch.backends.cudnn.allow_tf32 = cfg.precision != "fp32"  # fp32 means fp32
    elif getattr(cfg, "shard", False):
        return_freed_memory()
    else:
        keep_freed_memory()
    if cfg.compile:
        # A compiled backward may overwrite what its forward saved, and then a GAN cannot call it a second time.
        importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


@contextmanager
def full_fp32(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32 in here. With their few digits, a score such as FID would depend on the card."""
    # Only these switches can be read whichever of torch's two ways a script took to set them.
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as stack:
        for switch in switches:
            if switch.fp32_precision not in ("ieee", "none"):
                stack.callback(_restore_precision, switch, switch.fp32_precision)
                switch.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield


def _restore_precision(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # it then follows torch.backends.fp32_precision, as it may have before
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start in here do not interrupt a running thread when they wake up (Linux's SCHED_BATCH).

    Where ranks fill every core, gloo's threads otherwise get in each other's way, and a collective takes 3 ms for 1.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def keep_freed_memory() -> None:
    """glibc gives freed activations back to the kernel, and the next step pays a page fault for every page of them."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it accepts


def return_freed_memory() -> None:
    """For --shard: gathered weights come and go among the shards, and their gaps would double the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**19)


def release_freed_memory() -> None:
    """Give back what `keep_freed_memory` has kept. Tensors of changing sizes leave gaps that are never used again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


# ----------------------------------------------------------------------------------------------------------------------
# Whether this torch can use the GPUs that it counts. It also counts cards, and drivers, that are too old for it.


def why_unusable(gpus: Sequence[int]) -> str | None:
    """What goes wrong with one of them, and the remedy; None if all work.

    A child process tries them, since CUDA would otherwise keep memory on each for as long as this one lives.
    """
    if not gpus:
        return None
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            problem = child.submit(_try_each, gpus).result()
    except BrokenProcessPool:
        return _explained(gpus[0], "starting CUDA crashed")
    if problem and "forked subprocess" in problem:  # the script has started CUDA already, so no child can
        return _try_each(gpus)
    return problem


def _try_each(gpus: Sequence[int]) -> str | None:
    for index in gpus:
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.ones(1, device=torch.device("cuda", index)).add(1).item()
        except Exception as error:  # which kind depends on torch's version and the driver's
            return _explained(index, first_line(error).removeprefix("CUDA error: ").partition(". Please")[0])
    return None


def _explained(index: int, cause: str) -> str:
    problem = f"torch {torch.__version__} cannot use GPU {index} ({cause})."
    if "out of memory" in cause or "busy" in cause:
        return f"{problem} Another program has it: see nvidia-smi, and choose others with --device."
    return (
        f"{problem} If the driver or the card is too old for its CUDA {torch.version.cuda}, install torch 2.14 and"
        " torchvision in their builds for CUDA 12.6 (cu126), as PyTorch's install page shows."
    )
