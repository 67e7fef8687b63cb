"""Claiming the files of an `evaluate` command, which every pipeline names alike."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from PIL import Image

from common.config import Options
from common.outputs import Sources, claim
from common.world import World


def claim_report(
    output: Path,
    sources: Sources,
    data_names: Iterable[str],
    cfg: Options,
    world: World,
    more_files: Mapping[Path, Sources] | None = None,
    is_from_release: Callable[[Path], bool] | None = None,
) -> None:
    """Claim eval.json, report.png and `more_files`. `sources` are the model and the data.

    The first release kept no records. Its eval.json counts as this data's if it mentions one of the `data_names`, and
    then so do the files that belong to it, unless `is_from_release` is there to judge the further ones.
    """
    names = [json.dumps(name)[1:-1] for name in data_names]

    def belongs_to_our_scores(path: Path) -> bool:
        if is_from_release is not None and path.parent != output:
            return is_from_release(path)
        text = (output / "eval.json").read_text()
        result = json.loads(text)
        if result["version"] != 1 or not {"scores", "conventions"} <= result.keys():
            return False
        if path.name == "report.png":
            with Image.open(path) as report:
                if "Matplotlib" not in report.info["Software"]:
                    return False
        return any(name in text for name in names)

    plan = {output / "eval.json": sources, output / "report.png": sources, **(more_files or {})}
    claim(plan, cfg, world, belongs_to_our_scores)
