"""`python inject.py FAULT SCRIPT [flags]` runs an unchanged script with a fault at an exact place.

pause:STEP     in that step each rank writes its pid to paused.RANK, and waits for a file named go
pause-save:N   the Nth checkpoint stops half written; rank 0 then pauses as above
raise:STEP     the last rank raises in that step
nan:A-B        the last rank's loss is NaN in steps A to B
bypass         the script's forward skips DDP
dump           after each step each rank writes its weights to weights.RANK
census         each rank says whether gloo had threads in training, and whether it has when the script has ended
"""

import gc
import io
import itertools
import os
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

import common.world
from common.checkpoints import Checkpoints
from common.logger import Logger

fault, _, argument = sys.argv[1].partition(":")
add, backward, save, save_if_due = Logger.add, torch.Tensor.backward, torch.save, Checkpoints.save_if_due
saves, position = itertools.count(1), {"done": 0}


def is_last_rank():
    distributed = torch.distributed
    return not distributed.is_initialized() or distributed.get_rank() == distributed.get_world_size() - 1


def gloo_has_threads():
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it ended meanwhile
            if "gloo" in name.read_text():
                return True
    return False


def pause(rank):
    Path(f"pid.{rank}").write_text(str(os.getpid()))
    Path(f"pid.{rank}").rename(f"paused.{rank}")
    deadline = time.monotonic() + 300
    while not Path("go").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def faulty_add(self, step, **values):
    position["done"] = step
    position["threads"] = fault == "census" and gloo_has_threads()
    if fault == "raise" and step == int(argument) and is_last_rank():
        raise ZeroDivisionError("the injected fault")
    add(self, step, **values)
    if fault == "pause" and step == int(argument):
        pause(self.world.rank)


def faulty_backward(self, *args, **kwargs):
    first, last = map(int, argument.split("-"))
    poisoned = first <= position["done"] + 1 <= last and is_last_rank()
    return backward(self * torch.nan if poisoned else self, *args, **kwargs)


def faulty_save(contents, file, **kwargs):
    if not isinstance(contents, dict) or next(saves) != int(argument):  # torch pickles storages through save too
        return save(contents, file, **kwargs)
    save(contents, whole := io.BytesIO())
    file.write(whole.getvalue()[: whole.tell() // 2])
    file.flush()
    pause(0)


def dumping_save_if_due(self, step, **kwargs):
    nets = {name: item.state_dict() for name, item in self.objects.items() if isinstance(item, torch.nn.Module)}
    save(nets, f"weights.{self.world.rank}")
    save_if_due(self, step, **kwargs)


Logger.add = faulty_add
if fault == "nan":
    torch.Tensor.backward = faulty_backward
elif fault == "pause-save":
    torch.save = faulty_save
elif fault == "bypass":
    common.world.data_parallel = lambda net, *_, **__: net
elif fault == "dump":
    Checkpoints.save_if_due = dumping_save_if_due
elif fault == "census":
    gc.disable()  # or a timely collection could hide a cycle that holds the group

sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)  # as Python would have it
runpy.run_path(sys.argv[0], run_name="__main__")
if fault == "census":
    print(f"gloo's threads in training: {position['threads']}, after it: {gloo_has_threads()}")
