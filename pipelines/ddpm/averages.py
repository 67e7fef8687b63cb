"""Averages of the weights: the usual moving one, and for post-hoc EMA two more, from which any other can be mixed.

Version 1 of RUN/snapshots/step_N.pt is a dict that loads with weights_only=True:

    format, version   "snapshot", 1
    step              N
    averages          for each length, the averaged parameters by name

A checkpoint holds the averages of its own step in the same form.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint_file import SavedCheckpoint, read_weights, run_of, step_files, step_of
from common.errors import InputError, warn
from common.runtime.files import atomic_write, remove_leftovers
from common.runtime.transfer import host_copy
from common.world import World
from models.ddpm.posthoc import Profile, mixture
from models.ema import update_ema

VERSION = 1
FOLDER = "snapshots"
LENGTHS = (0.05, 0.10)  # the paper's
POOR_FIT = 0.1  # the relative error of a mixed profile from which we warn

Averages = dict[float, dict[str, Tensor]]


class WeightAverage:
    """Follows `net` through its training. Give `Run` both `ema` and `snapshots`, so that they are saved."""

    def __init__(self, net: nn.Module, decay: float, snapshot_every: int | None, run_dir: Path, world: World) -> None:
        self._net = net
        self._decay = decay
        self.ema = copy.deepcopy(net).eval().requires_grad_(False)  # the network that samples
        self.snapshots = Snapshots(net, snapshot_every, run_dir, world)

    def update(self, step: int) -> None:
        """Call after the optimiser's step."""
        update_ema(self.ema, self._net, step, self._decay)
        self.snapshots.update(step)


class Snapshots:
    """Tracks two power averages of `net`, and writes them `every` so many steps. With None it does nothing."""

    def __init__(self, net: nn.Module, every: int | None, run_dir: Path, world: World) -> None:
        self.net = net
        self.every = every
        self.folder = run_dir / FOLDER
        self.world = world
        # Copies of the network, so that --shard splits them as it does the network.
        self.copies = {length: copy.deepcopy(net).requires_grad_(False) for length in (LENGTHS if every else ())}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after the optimiser's step, and before the checkpoint's."""
        for length, average in self.copies.items():
            share = 1 - Profile(step, length).decay
            torch._foreach_lerp_(list(average.parameters()), list(self.net.parameters()), share)
        if self.every and step % self.every == 0:
            averages = host_copy(self.state_dict(), self.world)
            self.world.from_main(lambda: self._write(step, averages))

    def _write(self, step: int, averages: Averages) -> None:
        remove_leftovers(self.folder)
        with atomic_write(self.folder / f"step_{step:08d}.pt") as file:
            torch.save({"format": "snapshot", "version": VERSION, "step": step, "averages": averages}, file)

    def state_dict(self) -> Averages:
        """For a checkpoint."""
        return {
            length: {name: value.detach() for name, value in average.named_parameters()}
            for length, average in self.copies.items()
        }

    def load_state_dict(self, state: Averages) -> None:
        """From a checkpoint."""
        if self.copies and not state:
            raise InputError("--snapshot-every must be on from a run's first step, and this checkpoint had it off")
        for length, average in self.state_dict().items():
            for name, value in average.items():
                value.copy_(state[length][name])


def mixed_weights(saved: SavedCheckpoint, length: float) -> dict[str, Tensor]:
    """The weights that a power average of this length would have had at the checkpoint's step."""
    own: Averages = saved.state.get("snapshots", {})
    if not own:
        raise InputError("--ema-length needs a run that was trained with --snapshot-every")
    run_dir = run_of(saved.path)
    files = step_files(run_dir / FOLDER) if run_dir else []
    earlier = {step_of(file): file for file in files if step_of(file) < saved.step}

    profiles = [Profile(step, tracked) for step in [saved.step, *earlier] for tracked in own]
    shares, error = mixture(profiles, Profile(saved.step, length))
    share_of = dict(zip(profiles, shares, strict=True))
    if error > POOR_FIT:
        warn(
            f"the {len(earlier)} snapshots before step {saved.step} miss the profile of --ema-length {length} by"
            f" {error:.0%}: choose a length nearer to {LENGTHS[0]} or {LENGTHS[1]}, or store them more often"
        )

    # Shares can be large and of either sign, so the sum is in float64. One snapshot is in memory at a time.
    total: dict[str, Tensor] = {}
    for step in [saved.step, *earlier]:
        averages = own if step == saved.step else _read_snapshot(earlier[step])
        for tracked, average in averages.items():
            for name, value in average.items():
                total[name] = total.get(name, 0) + share_of[Profile(step, tracked)] * value.double()
    last = saved.state["net"]
    return last | {name: value.to(last[name].dtype) for name, value in total.items()}


def _read_snapshot(path: Path) -> Averages:
    contents: Any = read_weights(path)
    if not isinstance(contents, dict) or contents.get("format") != "snapshot":
        raise InputError(f"{path} is not a snapshot: move it out of that folder")
    if contents["version"] > VERSION:
        raise InputError(f"{path} has format version {contents['version']}, above {VERSION}: upgrade Quintet")
    return contents["averages"]
