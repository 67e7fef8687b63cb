"""Long commands go on where they stopped, and never reuse a result that no longer holds."""

import json
import signal
from dataclasses import replace

import pytest
import torch

from common.config import Options
from common.journal import journal
from common.runtime.files import write_text
from common.world import World
from tests.conformance.scripts import DDPM, GIFS, GVS, HOLO, LATENT
from tests.samples import write_photos, write_street_scenes
from tests.smoke import INJECT


class Interrupted(Exception):
    pass


def run(output, *depends_on, cfg=Options(), stop_at=None):  # noqa: B008
    """Returns the parts that were worked on."""
    done = []

    def work(index):
        if index == stop_at:
            raise Interrupted
        done.append(index)
        write_text(output / f"{index}.txt", "result")
        return {"square": torch.tensor(index**2)}

    with journal(output, cfg, World(), *depends_on) as once:
        results = World().map_items(once(work), range(4))
    assert [int(result["square"]) for result in results] == [0, 1, 4, 9]
    assert not list(output.glob(".unfinished*")) or done == [0, 1, 2, 3]
    return done


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("nothing", [3]),
        ("a free flag", [3]),
        ("an output is deleted", [1, 3]),
        ("an output is replaced", [1, 3]),
        ("an entry is damaged", [2, 3]),
        ("a flag", [0, 1, 2, 3]),
        ("a weight", [0, 1, 2, 3]),
        ("an input", [0, 1, 2, 3]),
        ("the script", [0, 1, 2, 3]),
    ],
)
def test_only_what_still_holds_is_skipped(tmp_path, monkeypatch, change, redone):
    output = tmp_path / "output"
    weights = {"w": torch.zeros(3, dtype=torch.bfloat16)}
    for name in ("input.txt", "script.py"):
        (tmp_path / name).write_text("old")
    monkeypatch.setattr("sys.argv", [str(tmp_path / "script.py")])
    with pytest.raises(Interrupted):
        run(output, weights, [tmp_path / "input.txt"], stop_at=3)

    changes = {
        "an output is deleted": (output / "1.txt").unlink,
        "an output is replaced": lambda: (output / "1.txt").write_text("by another command"),
        "an entry is damaged": lambda: next(output.glob(".unfinished*/2.pt")).write_bytes(b"PK"),
        "a weight": lambda: weights["w"].add_(1),
        "an input": lambda: (tmp_path / "input.txt").write_text("newer"),
        "the script": lambda: (tmp_path / "script.py").write_text("new"),
    }
    changes.get(change, int)()
    cfg = replace(Options(), **{"a flag": {"seed": 1}, "a free flag": {"procs": 2}}.get(change, {}))
    assert run(output, weights, [tmp_path / "input.txt"], cfg=cfg) == redone


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(item) for key, item in value.items() if "seconds" not in key}
    return [without_times(item) for item in value] if isinstance(value, list) else value


def results_in(folder):
    """All but the report, which shows times, and the records of who wrote what."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "report.png"]
    files = [path for path in files if path.parent.name != ".quintet"]
    return {
        path.relative_to(folder): without_times(json.loads(path.read_bytes()))
        if path.suffix == ".json"
        else path.read_bytes()
        for path in files
        if "seconds" not in path.read_bytes().decode("latin-1") or path.suffix == ".json"
    }


@pytest.mark.parametrize(
    ("script", "command"),
    [
        (DDPM, "sample --count 10 --batch-size 3 --sample-steps 4"),
        (DDPM, f"evaluate --batch-size 6 {DDPM.scoring}"),
        (HOLO, "generate photos"),
        (HOLO, f"evaluate --data-dir photos --count 3 --save-all {HOLO.scoring}"),
        (GIFS, "generate --resolution 24"),
        (GIFS, f"evaluate {GIFS.scoring}"),
        (GVS, "render maps --frames 2"),
        (GVS, f"evaluate {GVS.scoring}"),
        (LATENT, f"evaluate --data-dir photos {LATENT.scoring}"),
    ],
    ids=lambda value: str(value).split()[0],
)
@pytest.mark.ci
def test_a_stopped_command_does_each_part_once_and_gives_the_same_files(script, command, jobs, unbroken):
    write_photos(jobs.folder / "photos")
    if "maps" in command:
        maps = sorted(write_street_scenes(jobs.folder / "streets").rglob("semantic_segmentation/*.png"))
        (jobs.folder / "maps").mkdir()
        for index in range(3):
            maps[index].rename(jobs.folder / f"maps/{index}.png")

    def start(output, stop_after):
        words = (*command.split(), "--checkpoint", unbroken(1), "--output", output)
        return jobs.start(INJECT, f"parts:{stop_after}", script.path, *words)

    parts = start("whole", 0).succeeds().output.count("finished a part")
    assert parts >= 3
    assert start("stopped", parts - 1).wait() == 128 + signal.SIGUSR1
    assert start("stopped", 0).succeeds().output.count("finished a part") == 1
    assert results_in(jobs.folder / "stopped") == results_in(jobs.folder / "whole")
