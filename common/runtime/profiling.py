"""--profile: a torch profiler trace of a few training steps, and a table of where their time goes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerAction, ProfilerActivity, profile

from common.config import RunConfig
from common.runtime.files import make_folder, write_errors
from common.world import World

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
