"""Starting a command as one process, as `--procs` ranks, or under torchrun, srun or mpirun, and ending it cleanly."""

import gc
import inspect
import io
import os
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.nn  # before any group exists, or its default arguments keep that group alive for ever

from common import outputs
from common.cli import Command, OldNames, Settings, parse
from common.config import Options, RunConfig
from common.errors import Failure, InputError, first_line, warn
from common.runtime import background, debugger, locks, reading, signals, slurm
from common.runtime.devices import (
    allowed_cores,
    configure_torch,
    gpu_of_rank,
    patient_threads,
    requested_gpus,
    resolve_precision,
    why_unusable,
)
from common.runtime.memory import is_out_of_memory, out_of_memory
from common.runtime.rehearsal import run_fitted
from common.runtime.rendezvous import Placement, Seat, choose_network, external_placement, meet, mpi_ranks
from common.runtime.signals import Stopped
from common.runtime.spawn import spawn
from common.seeding import seed_all
from common.world import World, end_patient_group, start_patient_group

SHARD_ADVICE = (
    "With --shard, a network's weights are whole only inside its forward. Keep an average as a copy.deepcopy of the"
    " network, give it to Run, and see docs/scale.md."
)


def run_command(
    commands: Sequence[Command],
    presets: Mapping[str, Settings] | None = None,
    old_flags: Mapping[str, OldNames] | None = None,
    run_name: str | None = None,
) -> None:
    """A script's `main`: read the command line, and run the command that it names (else the first) on every rank.

    The global generators start from --seed, alike on all ranks, so that all build the same network and splits.
    `old_flags` and `run_name` are those of `parse`.
    """
    command, cfg = parse(commands, presets or {}, old_flags, run_name=run_name)
    launch(partial(_run_seeded, command), cfg)


def _run_seeded(command: Command, cfg: Options, world: World) -> None:
    seed_all(cfg.seed, "weights")
    command(cfg, world)


def launch(command: Command, cfg: Options) -> None:
    """Run `command(cfg, world)` on every rank. Returns if it succeeds; otherwise says why and exits."""
    try:
        placement = external_placement()
        gpus = _usable_gpus(cfg, placement)
        if placement is not None:
            _run_rank(command, cfg, gpus, placement)
            return
        most_ranks = cfg.most_ranks()
        if not cfg.procs and most_ranks is not None and most_ranks < len(gpus):
            print(f"using {most_ranks} of {len(gpus)} GPUs: each needs a sample of the --global-batch", flush=True)
            gpus = gpus[:most_ranks]
        procs = cfg.procs or max(len(gpus), 1)
        gpu_of_rank(gpus, procs - 1)  # too many ranks: say so before starting any
        if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1 and "SLURM_STEP_ID" not in os.environ:
            warn("this job has several nodes, but without srun only the first is used")
        if procs == 1:
            _run_rank(command, cfg, gpus, Placement())
        else:
            spawn(partial(_run_local_rank, command, cfg, gpus, procs), procs, fork=not gpus)
    except Failure as error:
        _exit(_report(error))


def _usable_gpus(cfg: Options, placement: Placement | None) -> list[int]:
    """Those that --device asks for. Where they do not work, only a command that can do without them goes on."""
    gpus = requested_gpus(cfg.device) if cfg.uses_gpu() else []
    if placement is None:
        needed = gpus[: cfg.procs or cfg.most_ranks()]
    else:  # each rank tries its own
        needed = gpus[placement.local_rank : placement.local_rank + 1] or gpus[:1]
    problem = why_unusable(needed)
    if problem is None:
        return gpus
    if isinstance(cfg, RunConfig) or cfg.device.strip().lower() != "auto":  # a CPU would take weeks over training
        raise InputError(f"{problem} Or pass --device cpu.")
    warn(f"going on with the CPU: {problem}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or autograd and the loaders would try it again
    return []


def _run_local_rank(command: Command, cfg: Options, gpus: list[int], procs: int, rank: int, url: str) -> None:
    _run_rank(command, cfg, gpus, Placement(rank, procs, rank, procs, url))


def _run_rank(command: Command, cfg: Options, gpus: list[int], placement: Placement) -> None:
    store = None
    seats = [Seat(socket.gethostname(), allowed_cores())]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding
    try:
        signals.install(second_interrupt_exits=not placement.url)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _exit_with_torchrun()
        if placement.size > 1:
            store, seats = meet(placement.url, placement.rank, placement.size, cfg.timeout)
            slurm.share_progress(store)
            debugger.install(store, placement.rank)
        world = _join(cfg, gpus, placement, store, seats)
        function = command.args[0] if isinstance(command, partial) and command.func is _run_seeded else command
        outputs.begin(getattr(function, "__name__", ""))
        reading.settings.follow(cfg)
        if isinstance(cfg, RunConfig):
            reading.settings.begin_training(cfg, world)
        _run_explained(command, cfg, replace(world, script=_script_of(function)))
        signals.defer()  # the work is done, so a late signal has nothing to stop or requeue
        background.wait()
        _let_go()
        if store is not None:
            _leave()
    except (Exception, Stopped) as error:
        signals.defer()
        if placement.size == 1 and not isinstance(error, Failure | Stopped):
            raise  # a bug in the script: as in any program, Python shows it and a debugger can catch it
        # No collective from here on: the other ranks may be anywhere.
        is_training = isinstance(cfg, RunConfig)
        with suppress(Exception):
            background.wait()  # a checkpoint from before the error is worth finishing
        _let_go()
        _exit(_report(error, is_training) if store is None else _report_once(error, store, placement.rank, is_training))


def _run_explained(command: Command, cfg: Options, world: World) -> None:
    try:
        run_fitted(command, cfg, world)
    except Exception as error:
        if is_out_of_memory(error):
            raise out_of_memory(error, cfg, world.size) from None
        if getattr(cfg, "shard", False) and "DTensor" in str(error):
            error.add_note(SHARD_ADVICE)
        raise
    for let_go in world.loop.at_the_end:
        let_go()


def _let_go() -> None:
    """Let other jobs have this command's files and folders. Those on other nodes would wait to see that it is dead."""
    outputs.end()
    locks.release_all()


def _script_of(command: Any) -> str | None:
    """The name of the file that defines `command`, if it is a function in a file."""
    code = getattr(inspect.unwrap(command), "__code__", None)
    return Path(code.co_filename).stem if code and code.co_filename.endswith(".py") else None


def _exit_with_torchrun() -> None:
    # Unless told to handle them, torchrun dies of SIGUSR1 and SIGUSR2 without passing them on.
    signals.exit_with_parent(os.getppid(), seconds_to_save=30)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # If torchrun was killed while this rank imported torch, that parent is another process. Its store tells.
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 30).close()
        except ConnectionRefusedError:
            raise Failure("torchrun has ended, so this rank ends too") from None


def _join(cfg: Options, gpus: list[int], placement: Placement, store: dist.Store | None, seats: list[Seat]) -> World:
    """Take this rank's device, and start the process group."""
    # srun --gpus-per-task=1 shows each task only its own GPU, as number 0.
    is_srun_task = slurm.step_tasks() > 1 and "TORCHELASTIC_RUN_ID" not in os.environ and not mpi_ranks()
    bound = is_srun_task and len(gpus) == 1
    if is_srun_task and not bound:
        gpu_of_rank(gpus, slurm.tasks_on_node() - 1)  # too many tasks: all say so, and none waits for the others
    device = gpu_of_rank(gpus, 0 if bound else placement.local_rank)
    if cfg.device.strip().lower() == "mps" and cfg.uses_gpu():
        if placement.size > 1:
            raise InputError("--device mps takes one rank: leave out --procs")
        device = torch.device("mps")
    configure_torch(cfg, device, sum(seats[placement.rank].shares_cores_with(seat) for seat in seats))
    world = World(placement.rank, placement.size, device, resolve_precision(cfg.precision, device))
    if store is None:
        return world

    if world.is_main and placement.local_size < len(gpus):
        warn(f"{len(gpus)} GPUs are visible on this node, but only {placement.local_size} of them get a rank")
    choose_network(seats, world.rank)
    nccl = bool(gpus) and len(set(gpus)) == len(gpus)  # only gloo lets ranks share a card: --device 0,0
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    wait = timedelta(seconds=cfg.timeout)
    try:
        with nullcontext() if gpus else patient_threads():
            dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=wait)
            start_patient_group()
    except RuntimeError as error:
        raise Failure(
            f"rank {world.rank} met the others, but cannot connect to them ({first_line(error)}). Set"
            " GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from None
    if bound:
        cards = world.gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(cards)) < world.size:
            raise InputError("several tasks got the same GPU: ask SLURM for as many GPUs as tasks on each node")
    return world


def _leave() -> None:
    """Gloo's threads end only once nothing refers to the group. One that outlives Python can abort the process."""
    for _ in range(2):  # a finished command's DDP model may sit in a reference cycle, and FSDP's state in a second
        gc.collect()
    end_patient_group()  # rank 0 may host the store, so it must not leave early
    dist.destroy_process_group()


def _report(error: BaseException, is_training: bool = False) -> int:
    """Tell the user, requeue the job if that is what the signal meant, and return the exit status."""
    if isinstance(error, Stopped):
        print(error, file=sys.stderr, flush=True)  # first, because a requeue ends the job
        outcome = slurm.requeue_after_stop(error.number, is_training)
        if outcome:
            print(outcome, file=sys.stderr)
    elif isinstance(error, Failure):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return error.status if isinstance(error, Stopped | Failure) else 1


def _report_once(error: BaseException, store: dist.Store, rank: int, is_training: bool) -> int:
    """The first rank to fail speaks for the job. What the others see is the same error, or a lost connection."""
    try:
        first = store.add("failures", 1) == 1
        if not first:
            store.wait(["status"], timedelta(seconds=90))  # a launcher ends every rank once one has exited
            return int(store.get("status"))
    except RuntimeError:  # the store has gone with rank 0, or with torchrun
        if rank == 0:
            return _report(error, is_training)
        if isinstance(error, Stopped | Failure):
            return error.status
        print(f"rank {rank}: {first_line(error)}", file=sys.stderr)
        return 1
    if not isinstance(error, Stopped | Failure):
        print(f"rank {rank} failed:", file=sys.stderr)
    status = _report(error, is_training)
    with suppress(RuntimeError):
        store.set("status", str(status))
    return status


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's clean-up, which can wait for ever on a peer that is gone."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
