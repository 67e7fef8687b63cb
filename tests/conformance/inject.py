"""`python inject.py FAULT SCRIPT [flags]` runs an unchanged script with a fault at an exact place.

pause:STEP     in that step each rank writes its pid to paused.RANK, and waits for a file named go
pause-save:N   the Nth checkpoint stops half written; rank 0 then pauses as above
pause-write    a command pauses as above, before its first output takes its place
raise:STEP     the last rank raises in that step
nan:A-B        the last rank's loss is NaN in steps A to B
bypass         the script's forward skips DDP
dump           after each step each rank writes its weights to weights.RANK
draw           each step logs a draw from the global generators of torch, numpy and random, as dropout would make one
record         each optimiser step's gradients go to the folder `gradients`
follow:DIR     each step notes in errors.jsonl how far its gradient is from the one recorded in DIR, and uses the
               recorded one. So every step starts from the weights that the recorded run had.
lag:STEP       like pause, with ranks that read the stop flag a step late, as they do on GPUs
restart:STEP   the last rank dies in that step, once, while the others hang: only its torchrun counts a failure
parts:N        a command says when it has finished a part of its work, and gets SIGUSR1 after the Nth
census         each rank says whether gloo had threads in training, and whether it has when the script has ended
"""

import gc
import io
import itertools
import json
import os
import random
import runpy
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from common import outputs
from common.checkpoints import Checkpoints
from common.logger import Logger
from common.runtime import background, slurm
from common.runtime.sharding import is_sharded, sharded_like, whole
from common.world import World

fault, _, argument = sys.argv[1].partition(":")
if fault == "lag":
    fault = "pause"
    World.runs_ahead = True
add, backward, save, save_if_due = Logger.add, torch.Tensor.backward, torch.save, Checkpoints.save_if_due
recording = Logger.recording
saves, position = itertools.count(1), {"done": 0, "optimiser steps": 0}
squares = Counter()  # sums over this step's gradients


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
    if fault == "pause":
        background.wait()  # so that a test knows which checkpoints there are
    Path(f"pid.{rank}").write_text(str(os.getpid()))
    Path(f"pid.{rank}").rename(f"paused.{rank}")
    deadline = time.monotonic() + 300
    while not Path("go").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def counting_recording(self, done):
    position["done"] = done
    if fault in ("record", "follow"):  # not before: a script may fit a baseline first
        register_optimizer_step_pre_hook(record if fault == "record" else follow)
    return recording(self, done)


def next_gradients(optimizer):
    """The optimiser's parameters, and the name of this step's file. A step may have several optimisers."""
    position["optimiser steps"] += 1
    name = f"{position['done'] + 1}-{position['optimiser steps']}.pt"
    return [parameter for group in optimizer.param_groups for parameter in group["params"]], name


def record(optimizer, *_):
    parameters, name = next_gradients(optimizer)
    Path("gradients").mkdir(exist_ok=True)
    save([parameter.grad for parameter in parameters], Path("gradients", name))


def follow(optimizer, *_):
    parameters, name = next_gradients(optimizer)
    for parameter, recorded in zip(parameters, torch.load(Path(argument, name)), strict=True):
        assert (parameter.grad is None) == (recorded is None), "other parameters are used than on one rank"
        if recorded is not None:
            squares["error"] += float((whole(parameter.grad) - recorded).abs().double().square().sum())
            squares["norm"] += float(recorded.abs().double().square().sum())
            parameter.grad.copy_(sharded_like(parameter, recorded) if is_sharded(parameter) else recorded)


def note_gradient_error(step):
    with Path("errors.jsonl").open("a") as file:
        file.write(json.dumps({"step": step, "error": (squares["error"] / squares["norm"]) ** 0.5}) + "\n")
    squares.clear()


def faulty_add(self, step, **values):
    position["done"] = step
    position["optimiser steps"] = 0
    if squares["norm"]:
        note_gradient_error(step)
    position["threads"] = fault == "census" and gloo_has_threads()
    if fault == "raise" and step == int(argument) and is_last_rank():
        raise ZeroDivisionError("the injected fault")
    if fault == "restart" and step == int(argument) and not Path("died").exists():
        background.wait()
        self.world.max(0)
        if is_last_rank():
            Path("died").touch()
            os._exit(1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(300)
    if fault == "draw":
        values |= {"torch": torch.rand(()).item(), "numpy": np.random.rand(), "random": random.random()}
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


def dumping_save_if_due(self, step, *args, **kwargs):
    nets = {name: item.state_dict() for name, item in self.objects.items() if isinstance(item, torch.nn.Module)}
    save(tree_map_only(torch.Tensor, whole, nets), f"weights.{self.world.rank}")
    save_if_due(self, step, *args, **kwargs)


def counting_note_progress():
    print("finished a part", flush=True)
    if next(saves) == int(argument):
        signal.raise_signal(signal.SIGUSR1)


def pausing_add_record(*arguments):
    pause(0)
    add_record(*arguments)


add_record = outputs.add_record
Logger.add = faulty_add
Logger.recording = counting_recording
if fault == "nan":
    torch.Tensor.backward = faulty_backward
elif fault == "pause-save":
    torch.save = faulty_save
elif fault == "pause-write":
    outputs.add_record = pausing_add_record
elif fault == "bypass":
    torch.nn.parallel.DistributedDataParallel.forward = lambda self, *args, **kwargs: self.module(*args, **kwargs)
elif fault == "dump":
    Checkpoints.save_if_due = dumping_save_if_due
elif fault == "parts":
    slurm.note_progress = counting_note_progress
elif fault == "census":
    gc.disable()  # or a timely collection could hide a cycle that holds the group

sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)  # as Python would have it
runpy.run_path(sys.argv[0], run_name="__main__")
if fault == "census":
    print(f"gloo's threads in training: {position['threads']}, after it: {gloo_has_threads()}")
