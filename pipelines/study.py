"""`./run study FOLDER`: the state and the scores of every run below a folder, and their curves.

    ./run study runs/sweep
    ./run study runs/sweep --csv sweep.csv --score val_loss

Runs that differ only in their seed are also shown together, with their mean and deviation.
"""

import argparse
import csv
import io
import math
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from common import outputs
from common.checkpoint_file import step_files, step_of
from common.config import Options, RunConfig
from common.errors import Failure, InputError, counted, did_you_mean, warn
from common.logger import is_timing
from common.runtime.files import must_exist
from common.runtime.locks import is_held
from common.runtime.monitor import duration
from common.runtime.run_record import read_metrics, read_run_json
from common.world import World
from pipelines.report import new_figure, write_figure

# The settings of every run that say where and how fast it trains, and not what.
INCIDENTAL = {spec.name for spec in fields(RunConfig) if spec.metadata["free"]} - {"steps", "precision"}
MOST_PLOTS = 6
MOST_LABELS = 20
RECENT_LINES = 20  # of a log, that give its speed


@dataclass(frozen=True)
class StudiedRun:
    """A run folder, as it is now."""

    name: str
    state: str  # running, stopped or done
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    best_by: dict[str, Any] | None  # the name and the direction of the score that best.pt follows

    @property
    def step(self) -> int:
        """The last that it has logged."""
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def seconds_left(self) -> float | None:
        """At its recent speed, if that is known."""
        timed = [line for line in self.metrics[-RECENT_LINES:] if _is_number(line.get("wall_seconds"))]
        if self.state == "done" or not timed:
            return None
        first = timed[0] if len(timed) > 1 else {"step": 0, "wall_seconds": 0}
        seconds_per_step = (timed[-1]["wall_seconds"] - first["wall_seconds"]) / (timed[-1]["step"] - first["step"])
        return seconds_per_step * max(self.config["steps"] - self.step, 0)

    def setting(self, name: str) -> Any:
        """For showing. A table is for sharing, so a path is only its last two names."""
        value = self.config.get(name)
        return "/".join(Path(value).parts[1:][-2:]) if isinstance(value, str) and value.startswith("/") else value

    def curve(self, name: str) -> dict[int, float]:
        """That score by step."""
        return {line["step"]: line[name] for line in self.metrics if _is_number(line.get(name))}

    def score(self, name: str) -> float | None:
        """A validation score at the step of best.pt, if the run keeps one. Otherwise its last value."""
        curve = self.curve(name)
        followed = self.curve(self.best_by["name"]) if self.best_by else {}
        if self.best_by and followed and (name.startswith("val") or name == self.best_by["name"]):
            choose = max if self.best_by["higher_is_better"] else min
            best_step = choose(followed, key=followed.__getitem__)
            if best_step in curve:
                return curve[best_step]
        return curve[max(curve)] if curve else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def find_runs(folder: Path) -> list[StudiedRun]:
    """Those in and below it, by name."""
    must_exist(folder)
    runs = []
    for run_dir in _run_folders(folder, set()):
        name = "/".join(run_dir.parts[len(folder.parts) :]) or folder.absolute().name
        try:
            runs.append(_read_run(run_dir, name))
        except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
            warn(f"left out {run_dir}, whose config.yaml cannot be read")
    if not runs:
        raise InputError(f"no run found in {folder}: give a run's folder, or one above it")
    return runs


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():
        return
    seen.add(folder.resolve())
    if read_run_json(folder) is not None:
        yield folder
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    for name in names:
        yield from _run_folders(folder / name, seen)


def _read_run(run_dir: Path, name: str) -> StudiedRun:
    config = dict(yaml.safe_load((run_dir / "config.yaml").read_bytes()))
    record = read_run_json(run_dir) or {}
    command = record["starts"][-1].get("command") if record["starts"] else None
    if command:
        config["script"] = Path(command[0]).stem.replace("-", "_")
    metrics = [line for line in read_metrics(run_dir) if isinstance(line, dict) and "step" in line]

    saved = step_files(run_dir / "checkpoints")
    reached = step_of(saved[0]) if saved else max([0, *(line["step"] for line in metrics)])
    state = "done" if reached >= config["steps"] else "running" if is_held(run_dir / ".lock") else "stopped"
    best_by = record.get("best_by")
    if best_by is None and (run_dir / "checkpoints/best.pt").exists():  # version 0.1.0 did not say
        best_by = {"name": "val_loss", "higher_is_better": False}
    return StudiedRun(name, state, config, metrics, best_by)


def differing_settings(runs: Sequence[StudiedRun]) -> list[str]:
    """Those with several values among the runs that have them."""
    names = dict.fromkeys(name for run in runs for name in run.config if name not in INCIDENTAL)
    return [name for name in names if len({repr(run.config[name]) for run in runs if name in run.config}) > 1]


def score_names(runs: Sequence[StudiedRun], wanted: Sequence[str]) -> list[str]:
    """The `wanted` ones; or else those that best.pt follows, the validation scores and the loss."""
    logged = dict.fromkeys(name for run in runs for line in run.metrics for name in line if _is_number(line[name]))
    for name in wanted:
        if name not in logged:
            raise InputError(f"no run has logged a number named {name!r}{did_you_mean(name, logged)}")
    followed = [run.best_by["name"] for run in runs if run.best_by]
    usual = [*followed, *(name for name in logged if name.startswith("val") and not is_timing(name)), "loss"]
    return list(dict.fromkeys(wanted or [name for name in usual if name in logged]))


def by_seed(runs: Sequence[StudiedRun], settings: Sequence[str]) -> list[list[StudiedRun]]:
    """The runs in groups that differ in nothing but their seed."""
    groups: dict[str, list[StudiedRun]] = {}
    for run in runs:
        groups.setdefault(repr([run.config.get(name) for name in settings if name != "seed"]), []).append(run)
    return list(groups.values())


# ----------------------------------------------------------------------------------------------------------------------
# Tables


def table_of_runs(runs: Sequence[StudiedRun], settings: Sequence[str], scores: Sequence[str]) -> list[list[Any]]:
    """A header, and a row for each run."""
    rows: list[list[Any]] = [["run", "state", "step", "time left", *settings, *scores]]
    for run in runs:
        left = None if run.seconds_left is None else duration(run.seconds_left)
        row = [run.name, run.state, f"{run.step}/{run.config['steps']}", left]
        rows.append([*row, *map(run.setting, settings), *map(run.score, scores)])
    return rows


def table_over_seeds(runs: Sequence[StudiedRun], settings: Sequence[str], scores: Sequence[str]) -> list[list[Any]]:
    """A header, and a row for each group's finished runs: the mean and the sample standard deviation."""
    shown = [name for name in settings if name != "seed"]
    rows: list[list[Any]] = [[*shown, "seeds done", *scores]]
    for group in by_seed(runs, settings):
        done = list({run.config.get("seed"): run for run in group if run.state == "done"}.values())
        row = [*map(group[0].setting, shown), f"{len(done)} of {len({run.config.get('seed') for run in group})}"]
        for name in scores:
            by_run = [run.score(name) for run in done]
            values = [value for value in by_run if value is not None]
            deviation = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
            row.append(f"{statistics.fmean(values):.4g}{deviation}" if values else None)
        rows.append(row)
    return rows


def _as_text(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def in_columns(rows: Sequence[Sequence[Any]]) -> str:
    """For a terminal."""
    cells = [[_as_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_csv(runs: Sequence[StudiedRun], settings: Sequence[str], scores: Sequence[str]) -> bytes:
    """A row for each run, with all digits. A text that a spreadsheet would take for a formula gets an apostrophe."""
    rows: list[list[Any]] = [["run", "state", "step", "of_steps", "seconds_left", *settings, *scores]]
    for run in runs:
        row = [run.name, run.state, run.step, run.config["steps"], run.seconds_left]
        rows.append([*row, *map(run.setting, settings), *map(run.score, scores)])
    text = io.StringIO()
    for row in rows:
        is_formula = [isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) for cell in row]
        csv.writer(text).writerow(f"'{cell}" if risky else cell for cell, risky in zip(row, is_formula, strict=True))
    return text.getvalue().encode(errors="replace")


# ----------------------------------------------------------------------------------------------------------------------
# The plot


def curves(runs: Sequence[StudiedRun], settings: Sequence[str], scores: Sequence[str]) -> Any:
    """A figure with a plot for each score. The seeds of one setting share a colour."""
    scores = scores[:MOST_PLOTS]
    columns = min(len(scores), 3)
    groups = by_seed(runs, settings)
    shown = [name for name in settings if name != "seed"]
    figure = new_figure(5 * columns + 1, 3.6 * math.ceil(len(scores) / columns) + 0.25 * min(len(groups), MOST_LABELS))
    handles = {}
    for place, name in enumerate(scores, start=1):
        axes = figure.add_subplot(math.ceil(len(scores) / columns), columns, place)
        for number, group in enumerate(groups):
            style = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3], "linewidth": 1.2}
            for curve in (run.curve(name) for run in group):
                (handles[number],) = axes.plot(curve.keys(), curve.values(), marker="." * (len(curve) < 20), **style)
        values = [value for run in runs for value in run.curve(name).values()]
        if min(values) > 0 and max(values) > 10 * min(values):
            axes.set_yscale("log")
        axes.set_xlabel("step")
        axes.set_title(_drawable(name), parse_math=False)
        axes.grid(alpha=0.3)

    labels = []
    for group in groups[:MOST_LABELS]:
        words = ", ".join(f"{name} {_as_text(group[0].setting(name))}" for name in shown)
        label = words if 0 < len(words) <= 60 else group[0].name
        labels.append(_drawable(f" {label} ({counted(len(group), 'run')})" if len(group) > 1 else f" {label}"))
    legend = figure.legend(list(handles.values())[:MOST_LABELS], labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name with dollar signs is text, not TeX
    return figure


def _drawable(text: str) -> str:
    return text.encode(errors="replace").decode()


# ----------------------------------------------------------------------------------------------------------------------
# The command


def study(folder: Path, wanted: Sequence[str], csv_path: Path | None, plot: Path | None, overwrite: bool) -> None:
    """Print the tables, and write the files."""
    runs = find_runs(folder)
    settings = differing_settings(runs)
    scores = score_names(runs, wanted)
    print(in_columns(table_of_runs(runs, settings, scores)))
    print("Validation scores are those at best.pt's step, where a run keeps one. Any others are the last.")
    if "seed" in settings and len(by_seed(runs, settings)) < len(runs):
        print(f"\nThe mean ± standard deviation over seeds:\n{in_columns(table_over_seeds(runs, settings, scores))}")

    plot = plot or (folder if os.access(folder, os.W_OK) else Path()) / "study.png"
    paths = [path for path in (csv_path, plot if scores else None) if path]
    files = outputs.claim(dict.fromkeys(paths, (folder,)), Options(overwrite=overwrite), World())
    if csv_path:
        with files.open(csv_path) as file:
            file.write(as_csv(runs, settings, scores))
    if scores:
        write_figure(plot, curves(runs, settings, scores), files.open)
    if paths:
        print(f"\nwrote {' and '.join(map(str, paths))}")


def main() -> None:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        "./run study", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs"), help="with runs below it (default: runs)")
    parser.add_argument("--score", nargs="+", default=[], help="logged names to show (default: validation and loss)")
    parser.add_argument("--csv", type=Path, nargs="?", const=Path(), help="also write a row for each run to this file")
    parser.add_argument("-o", "--output", type=Path, help="the plot's PNG file (default: FOLDER/study.png)")
    parser.add_argument("--overwrite", action="store_true", help="also replace files that this command did not write")
    flags = parser.parse_args()
    csv_path = flags.folder / "study.csv" if flags.csv == Path() else flags.csv
    plot = flags.output if flags.output is None or flags.output.suffix == ".png" else flags.output / "study.png"
    outputs.begin("study")
    try:
        study(flags.folder, flags.score, csv_path, plot, flags.overwrite)
    except Failure as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main()
