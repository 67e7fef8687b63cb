"""Weights alone in a small file, as `export` writes them and as pipelines/METHOD/weights/ ships them.

Version 1 is a safetensors file of one network's state dict. Its metadata has "quintet", which is JSON:

    format, version   "weights", 1
    script, step      as in a checkpoint
    config            the training config, without its paths
    metadata          what rebuilds the network, such as its architecture
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.checkpoint_file import SavedCheckpoint, open_checkpoint, run_of
from common.config import RunConfig, field_types
from common.errors import InputError, first_line, require
from common.outputs import claim
from common.runtime.files import atomic_write, must_exist
from common.world import World
from pipelines.outputs import named_file

VERSION = 1
SUFFIX = ".safetensors"


def shipped_weights(method: str) -> dict[str, Path]:
    """The models that come with a method, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / method / "weights").glob(f"*{SUFFIX}"))}


def open_weights(path: Path, method: str) -> SavedCheckpoint:
    """Like `open_checkpoint`, but `path` may also be an exported file, or the name of a model that `method` ships."""
    if path.parent == Path() and not path.exists():
        path = shipped_weights(method).get(path.name, path)
    if path.suffix != SUFFIX:
        return open_checkpoint(path)

    must_exist(path, "--checkpoint")
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("quintet", "{}"))
            if about.get("format") != "weights":
                raise InputError(f"{path} holds other weights than this script's `export` writes")
            if about["version"] > VERSION:
                raise InputError(f"{path} has format version {about['version']}, above {VERSION}: upgrade Quintet")
            state = {"net": {name: file.get_tensor(name) for name in file.keys()}}  # noqa: SIM118 (it is no dict)
        return SavedCheckpoint(path, about["script"], about["step"], about["config"], about["metadata"], state)
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)})") from None


def export_weights(
    saved: SavedCheckpoint, weights: Mapping[str, Tensor], config: type[RunConfig], cfg: Any, world: World
) -> None:
    """An `export` command, whose flags `cfg` are: write the file to its --output, else into the run's folder."""
    run_dir = run_of(saved.path)
    path = named_file(cfg.output, [SUFFIX]) or (cfg.output or run_dir or Path()) / f"model{SUFFIX}"
    claim({path: (run_dir or saved.path,)}, cfg, world)
    world.print(f"{saved.origin}: {path}")
    if world.is_main and not cfg.dry_run:
        write_weights(path, saved, weights, config)


def write_weights(path: Path, saved: SavedCheckpoint, weights: Mapping[str, Tensor], config: type[RunConfig]) -> None:
    """Write the `weights` of the checkpoint `saved`, whose training config is of the class `config`."""
    # The file is for sharing, and a path says more of its maker than of the model.
    paths = {name for name, kind in field_types(config).items() if "Path" in str(kind)}
    about: dict[str, Any] = {
        "format": "weights",
        "version": VERSION,
        "script": saved.script,
        "step": saved.step,
        "config": {name: _without_folders(value) for name, value in saved.config.items() if name not in paths},
        "metadata": saved.metadata,
    }
    tensors = {name: value.detach().cpu().contiguous() for name, value in weights.items()}
    with atomic_write(path) as file:
        file.write(require("safetensors.torch").save(tensors, metadata={"quintet": json.dumps(about)}))


def _without_folders(value: Any) -> Any:
    """A setting that is text may name a file too, as GVS's --classes does."""
    return Path(value).name if isinstance(value, str) else value
