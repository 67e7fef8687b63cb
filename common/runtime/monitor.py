"""Watching a run while it trains: a bar on a terminal, time-stamped lines in a batch job's log, and --profile."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile
from tqdm import tqdm

from common.config import RunConfig
from common.runtime.files import make_folder, write_errors
from common.runtime.memory import peak_bytes
from common.runtime.progress import Progress
from common.world import World

LEAST_SECONDS = 20  # between two lines that show no validation
MOST_SECONDS = 60  # without a line, however far the next line of metrics.jsonl is
SHOWN_CHARACTERS = 200  # of a logged text

_data_seconds = 0.0  # that this process has waited for training batches


@contextmanager
def waiting_for_data() -> Iterator[None]:
    """Count the time in here as spent waiting for a batch."""
    global _data_seconds
    start = time.perf_counter()
    with torch.profiler.record_function("wait for data"):
        yield
    _data_seconds += time.perf_counter() - start


def note(message: str) -> None:
    """Add a time-stamped line to a batch job's log. A terminal has the bar instead."""
    if not sys.stderr.isatty():
        sys.stderr.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {message}\n")  # one write, as a thread may call this
        sys.stderr.flush()


def duration(seconds: float) -> str:
    """In the largest unit that gives 2 or more: 90 s, 35 min, 5.2 h, 340 days."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            amount = seconds / length
            return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.1f} {unit}"
    return f"{seconds:.0f} s"


class Meter:
    """Measures training by the wall clock, from one `read` to the next."""

    def __init__(self, cfg: RunConfig, world: World, done: int) -> None:
        self.batch = cfg.global_batch
        self.device = world.device
        self._restart(done)

    def _restart(self, step: int) -> None:
        self.step = step
        self.time = time.perf_counter()
        self.data_seconds = _data_seconds

    @property
    def seconds(self) -> float:
        """Since the last `read`."""
        return time.perf_counter() - self.time

    def read(self, step: int) -> dict[str, float]:
        """The speed up to this step, the share of that time spent waiting for data, and the peak memory."""
        seconds = self.seconds
        steps_per_second = (step - self.step) / seconds
        data_wait = (_data_seconds - self.data_seconds) / seconds
        self._restart(step)
        return {
            "steps_per_second": steps_per_second,
            "samples_per_second": steps_per_second * self.batch,
            "data_wait": data_wait,
            "peak_memory_mib": peak_bytes(self.device) / 2**20,
        }


class Status:
    """Rank 0's display of the steps after `done`."""

    def __init__(self, cfg: RunConfig, world: World, done: int) -> None:
        self.cfg = cfg
        self._meter = Meter(cfg, world, done)
        self._bar = Progress(desc="train", unit="step", initial=done, total=cfg.steps, disable=not sys.stderr.isatty())
        self._has_shown_values = False

    def update(self, step: int, values: Mapping[str, Any]) -> None:
        """Call once a step. `values` is the step's line of metrics.jsonl, and empty if it has none."""
        validated = self.cfg.due(step, self.cfg.eval_every)
        if not self._bar.disable:
            if values:
                brief = {name: values[name] for name in ("loss", "non_finite_steps") if name in values}
                self._bar.set_postfix(brief, refresh=False)
            self._bar.update()
            if validated:
                self._bar.write(self._describe(step, values), sys.stderr)
            return

        shows_values = bool(values) and (not self._has_shown_values or self._meter.seconds >= LEAST_SECONDS)
        if validated or shows_values or self._meter.seconds >= MOST_SECONDS:
            note(self._describe(step, values))
            self._has_shown_values |= bool(values)

    def close(self) -> None:
        """Leave the bar as it stands."""
        self._bar.close()

    def _describe(self, step: int, values: Mapping[str, Any]) -> str:
        speed = self._meter.read(step)
        seconds_left = (self.cfg.steps - step) / speed["steps_per_second"]
        parts = [f"step {step}/{self.cfg.steps}"]
        parts += [_shown(name, value) for name, value in values.items() if name not in ("step", "wall_seconds")]
        parts += [
            f"{speed['steps_per_second']:.3g} step/s",
            f"{speed['samples_per_second']:,.1f} samples/s",
            f"data wait {speed['data_wait']:.0%}",
            f"peak memory {speed['peak_memory_mib']:,.0f} MiB",
            f"{tqdm.format_interval(seconds_left)} left",
        ]
        return "  ".join(parts)


def _shown(name: str, value: float | str) -> str:
    if isinstance(value, str):  # quoted, so that it stays on its line and cannot steer the terminal
        return f"{name} {value[:SHOWN_CHARACTERS]!r}"
    if name == "tflops":
        return f"{value:.3g} TFLOP/s"
    if name == "share_of_peak":
        return f"{value:.1%} of peak"
    if name.endswith("_per_second"):
        return f"{value:,.0f} {name.removesuffix('_per_second')}/s"
    return f"{name} {value:.4g}"


# ----------------------------------------------------------------------------------------------------------------------
# --profile: a torch profiler trace of a few training steps, and a table of where their time goes

WARM_UP_STEPS = 10  # that compile, pick kernels and fill the loader's queue
PROFILED_STEPS = 5
TABLE_ROWS = 15


@contextmanager
def profiling(cfg: RunConfig, world: World, done: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Without --profile it does nothing."""
    if not cfg.profile:
        yield lambda: None
        return

    count = min(PROFILED_STEPS, cfg.steps - done)
    skipped = min(WARM_UP_STEPS, cfg.steps - done - count)
    first_step = done + skipped + 1
    on_gpu = world.device.type == "cuda"

    def action(steps_taken: int) -> ProfilerAction:
        position = steps_taken - skipped  # of the next step, among the profiled ones
        if position == -1:
            return ProfilerAction.WARMUP  # starting the profiler takes time of its own
        if position == count - 1:
            return ProfilerAction.RECORD_AND_SAVE
        return ProfilerAction.RECORD if 0 <= position < count else ProfilerAction.NONE

    def report(profiler: profile) -> None:
        path = cfg.run_dir / "profile" / f"step_{first_step:08d}.json"
        make_folder(path.parent)
        with write_errors(path):
            profiler.export_chrome_trace(str(path))
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = profiler.key_averages().table(order, row_limit=TABLE_ROWS, max_name_column_width=48)
        steps = f"steps {first_step} to {first_step + count - 1}"
        world.print(f"{table}\nThat is {steps} on rank 0. Open {path} in Perfetto or chrome://tracing.")

    if not on_gpu:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or a CUDA build of torch reports an error for the missing GPU
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities, schedule=action, on_trace_ready=report, acc_events=True) as profiler:
        yield profiler.step
