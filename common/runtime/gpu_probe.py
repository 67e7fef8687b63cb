"""Whether this torch can use the GPUs that it counts. It also counts cards, and drivers, that are too old for it."""

import multiprocessing
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from common.errors import first_line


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
