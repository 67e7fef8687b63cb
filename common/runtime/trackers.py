"""wandb and TensorBoard: opt-in copies of metrics.jsonl, whose failures never end a run."""

import os
import textwrap
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.config import RunConfig
from common.errors import first_line, require, warn
from common.runtime import signals
from common.runtime.run_folder import sweep_run_id

WANDB_SECONDS = 15  # the longest that training waits for wandb to connect, or to finish uploading


class Trackers:
    """Rank 0's connections to the trackers that the flags ask for. One that fails is dropped, with a warning."""

    def __init__(self, cfg: RunConfig, run_id: str, done: int) -> None:
        self.wandb_run: Any = None
        self.writer: Any = None
        if cfg.tensorboard:
            board = require("torch.utils.tensorboard", "tensorboard")
            self.writer = board.SummaryWriter(cfg.run_dir / "tensorboard", purge_step=done + 1)
        if cfg.wandb:
            self.wandb = require("wandb")
            with self._dropping("wandb_run"), signals.blocked():  # its helper process must survive the job's signals
                self.wandb_run = _start_wandb(self.wandb, cfg, run_id)

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        """Send a line of metrics.jsonl."""
        if self.wandb_run is not None:
            with self._dropping("wandb_run"):
                self.wandb_run.log(values)  # with the step as a field: wandb drops a `step=` that it has seen
        if self.writer is not None:
            with self._dropping("writer"):
                for name in values.keys() - {"step"}:
                    if isinstance(values[name], str):  # indented, or TensorBoard would read it as Markdown
                        self.writer.add_text(name, textwrap.indent(values[name], "    "), step)
                    else:
                        self.writer.add_scalar(name, values[name], step)

    def image(self, step: int, name: str, path: Path) -> None:
        """Send the picture at `path`."""
        if self.wandb_run is not None:
            with self._dropping("wandb_run"):
                self.wandb_run.log({"step": step, name: self.wandb.Image(str(path))})
        if self.writer is not None:
            with self._dropping("writer"), Image.open(path) as image:
                self.writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def close(self) -> None:
        """Finish the uploads, without waiting long for them."""
        if self.writer is not None:
            with self._dropping("writer"):
                self.writer.close()
        if self.wandb_run is not None:
            finishing = threading.Thread(target=self._finish_wandb, daemon=True)
            finishing.start()
            finishing.join(WANDB_SECONDS)

    def _finish_wandb(self) -> None:
        with self._dropping("wandb_run"):
            self.wandb_run.finish()

    @contextmanager
    def _dropping(self, tracker: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = "TensorBoard" if tracker == "writer" else "wandb"
            warn(f"{name} failed ({first_line(error)}); going on without it")
            setattr(self, tracker, None)


def _start_wandb(wandb: Any, cfg: RunConfig, run_id: str) -> Any:
    def start(mode: str) -> Any:
        own_id = sweep_run_id() or run_id
        if mode == "offline" and not sweep_run_id():
            # An offline run cannot be resumed, and one with the same id would replace it on sync. So each start is a
            # run of its own, and their group joins them.
            own_id = f"{run_id}-{uuid.uuid4().hex[:6]}"
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or settings.project or "quintet",
            name=os.environ.get("WANDB_NAME", "/".join(cfg.run_dir.absolute().parts[-2:])),
            id=own_id,
            group=os.environ.get("WANDB_RUN_GROUP", run_id if mode == "offline" else None),
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=cfg.run_dir,
            config=cfg.to_dict(),
            settings=wandb.Settings(init_timeout=WANDB_SECONDS, console="off", quiet=True),
        )
        run.define_metric("*", step_metric="step")
        return run

    if not os.environ.get("WANDB_MODE"):
        os.environ.pop("WANDB_MODE", None)  # wandb would reject an empty one
    settings = wandb.setup().settings  # from the environment, and from `wandb offline` or `wandb disabled`
    if settings.mode != "online":
        return start("offline" if settings.mode == "dryrun" else settings.mode)
    try:
        if wandb.login(prompt=False, verify=False):  # on a terminal, `init` would ask for a key and wait for ever
            return start("online")
        reason = "nobody is logged in"
    except Exception as error:
        reason = first_line(error)
    warn(f"wandb logs offline ({reason}); upload later with `wandb sync {cfg.run_dir}/wandb/offline-*`")
    return start("offline")
