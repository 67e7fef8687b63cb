"""A run's log, metrics.jsonl, and the other records that each start writes."""

import json
import math
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from common.config import RunConfig
from common.runtime.files import write_errors, write_text
from common.runtime.flops import peak_tflops
from common.runtime.monitor import Meter, Status, profiling
from common.runtime.run_record import keep_script, record_start
from common.runtime.trackers import Trackers
from common.world import World


@dataclass(frozen=True)
class Total:
    """A logged value that is summed over the ranks and the steps of a line, and then divided by the sum of `per`."""

    amount: Tensor
    per: Tensor | None = None

    def __add__(self, other: "Total") -> "Total":
        per = None if self.per is None or other.per is None else self.per + other.per
        return Total(self.amount + other.amount, per)

    @property
    def terms(self) -> list[Tensor]:
        """The one or two that are summed."""
        return [self.amount] if self.per is None else [self.amount, self.per]


Value = Tensor | Total | float | str


def is_timing(name: str) -> bool:
    """Whether that entry of metrics.jsonl comes from the clock. All others are the same however often a run stops."""
    return name in ("wall_seconds", "tflops", "share_of_peak") or name.endswith("_per_second")


class Logger:
    """Call each method on all ranks; rank 0 writes. Checkpoint it, so a resumed run logs as an unbroken one does."""

    def __init__(self, cfg: RunConfig, world: World) -> None:
        self.cfg = cfg
        self.world = world
        self.path = cfg.run_dir / "metrics.jsonl"
        self.flops: int | None = None  # of a step, over all ranks
        self._on_device: dict[str, list[Any]] = {}  # values since the last line, not fetched yet
        self._window: dict[str, list[Any]] = {}  # the fetched ones: a mean over the ranks, or a Total's summed terms

    @contextmanager
    def recording(self, done: int) -> Iterator[None]:
        """Record the steps after `done`, dropping the lines that a killed run wrote beyond it."""
        if not self.world.is_main:
            yield
            return
        run_id = record_start(self.cfg, self.world, done)  # first, since it marks the folder as a run's
        settings = {name: value for name, value in self.cfg.to_dict().items() if name != "overwrite"}
        write_text(self.cfg.run_dir / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        with write_errors(self.path):
            last_line = trim_metrics(self.path, done)
        self._clock_started = time.monotonic() - (last_line.get("wall_seconds") or 0)
        keep_script(self.cfg.run_dir, done)
        self._trackers = Trackers(self.cfg, run_id, done)
        self._status = Status(self.cfg, self.world, done)
        self._meter = Meter(self.cfg, self.world, done)
        try:
            with profiling(self.cfg, self.world, done) as self._end_profiled_step:
                yield
        finally:
            self._status.close()
            self._trackers.close()

    def add(self, step: int, **values: Value) -> None:
        """Call once a step. Tensors are averaged over the ranks and the steps of a line; the rest is written as given.

        Tensors stay on their device until a line is due, which is at every `log_every` and every `eval_every` steps.
        """
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._on_device.setdefault(name, []).append(value.detach())
            elif isinstance(value, Total):
                self._on_device.setdefault(name, []).append(value)
        line = {}
        if self.cfg.due(step, self.cfg.log_every) or self.cfg.due(step, self.cfg.eval_every):
            numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor | Total)}
            line = self._write_line(step, numbers)
        if self.world.is_main:
            self._status.update(step, line)
            self._end_profiled_step()

    def image(self, step: int, name: str, path: Path) -> None:
        """Show a picture that rank 0 has written in wandb and TensorBoard."""
        if self.world.is_main:
            self._trackers.image(step, name, path)

    def _fetch(self) -> None:
        """Move the waiting values to the window."""
        mine = {name: _as_numbers(values) for name, values in self._on_device.items()}
        ranks = self.world.gather(mine)
        for name in mine:
            steps = zip(*(theirs[name] for theirs in ranks), strict=True)
            self._window.setdefault(name, []).extend(map(over_ranks, steps))
        self._on_device = {}

    def _write_line(self, step: int, given: dict[str, Any]) -> dict[str, Any]:
        self._fetch()
        window = self._window
        self._window = {}
        if not self.world.is_main:
            return {}
        line: dict[str, Any] = {"step": step}
        sums_per_step = {}
        for name, values in window.items():
            finite = [value for value in values if np.isfinite(value).all()]
            line[name] = over_steps(finite)
            if len(finite) < len(values):
                line["non_finite_steps"] = max(line.get("non_finite_steps", 0), len(values) - len(finite))
            if finite and isinstance(finite[0], list) and len(finite[0]) == 1:
                sums_per_step[name] = line[name] / max(len(finite), step - self._meter.step)
        for name, value in given.items():
            line[name] = value if isinstance(value, int | str) else float(value)  # JSON refuses numpy's numbers

        speed = self._meter.read(step)
        timing = self._timing(speed["steps_per_second"], sums_per_step)
        line |= {name: value for name, value in timing.items() if name not in line}
        without_nan = {name: None if _is_not_finite(value) else value for name, value in line.items()}
        with write_errors(self.path), self.path.open("a") as file:
            file.write(json.dumps(without_nan) + "\n")
        self._trackers.scalars(step, line | speed)
        return line

    def _timing(self, steps_per_second: float, sums_per_step: dict[str, float]) -> dict[str, float]:
        rates = {f"{name}_per_second": amount * steps_per_second for name, amount in sums_per_step.items()}
        if self.flops:
            rates["tflops"] = self.flops * steps_per_second / 1e12
            peak = peak_tflops(self.world.device, self.world.precision)
            if peak:
                rates["share_of_peak"] = rates["tflops"] / (peak * self.world.size)
        rounded = {name: float(f"{value:.4g}") for name, value in rates.items()}
        return {"wall_seconds": round(time.monotonic() - self._clock_started, 3)} | rounded

    def state_dict(self) -> dict[str, Any]:
        """The values that have not made a line yet. All ranks must call it."""
        self._fetch()
        if self.world.is_main:
            with write_errors(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log
        return {"window": self._window, "flops": self.flops}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint."""
        self._window = state["window"]
        self.flops = state.get("flops")


def _as_numbers(values: list[Any]) -> list[Any]:
    """For each step a number, or a list of a Total's terms."""
    if isinstance(values[0], Total):
        columns = [torch.stack(terms).tolist() for terms in zip(*(value.terms for value in values), strict=True)]
        return [list(terms) for terms in zip(*columns, strict=True)]
    return torch.stack(values).tolist()


def over_ranks(values: Sequence[Any]) -> Any:
    """The mean of the ranks' numbers, or the sums of their Totals' terms."""
    if isinstance(values[0], list):
        return [sum(terms) for terms in zip(*values, strict=True)]
    return sum(values) / len(values)


def over_steps(values: list[Any]) -> float:
    """What a line says of its steps' results from `over_ranks`."""
    if not values:
        return math.nan
    if not isinstance(values[0], list):
        return sum(values) / len(values)
    amount, *per = (sum(terms) for terms in zip(*values, strict=True))
    if not per:
        return amount
    return amount / per[0] if per[0] else math.nan


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def trim_metrics(path: Path, step: int) -> dict[str, Any]:
    """Cut the log after `step`, and return its last line. It reads from the end, so a long run resumes as fast."""
    last_line: dict[str, Any] = {}
    if not path.exists() or not path.stat().st_size:
        return last_line
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    line = json.loads(text[start:end])  # a torn one fails
                    if line["step"] <= step:
                        last_line = line
                        break
                end = start
        file.truncate(end)
    return last_line
