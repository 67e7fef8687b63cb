"""`breakpoint()` among several ranks: one of them gets the keyboard, and the others go on."""

import os
import pdb
import sys
import time

import torch.distributed as dist

HEAD_START_SECONDS = 2  # of rank 0, for a breakpoint that all ranks reach


def install(store: dist.Store, rank: int) -> None:
    """The first rank to reach a breakpoint stops at all of its own from then on. The others never stop."""

    def stop_if_first() -> None:
        if rank > 0 and not store.check(["debugger"]):
            time.sleep(HEAD_START_SECONDS)
        owner = int(store.compare_set("debugger", "", str(rank)))
        if owner != rank:
            return
        print(f"\nRank {rank} is at a breakpoint. The others wait for it, for up to --timeout seconds.", flush=True)
        pdb.Pdb().set_trace(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):  # which names another debugger, or turns breakpoints off
        sys.breakpointhook = stop_if_first
