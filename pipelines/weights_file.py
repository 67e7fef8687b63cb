"""Weights alone in a small file, as `export` writes them and as pipelines/METHOD/weights/ ships them.

Version 1 is a safetensors file of one network's state dict. Its metadata has "quintet", which is JSON:

    format, version   "weights", 1
    script, step      as in a checkpoint
    config            the training config, without its paths
    metadata          what rebuilds the network, such as its architecture
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from common.checkpoint_file import SavedCheckpoint
from common.config import RunConfig, field_types
from common.errors import InputError, first_line, require
from common.runtime.files import Opener, atomic_write, must_exist

VERSION = 1
SUFFIX = ".safetensors"


def read_weights_file(path: Path) -> SavedCheckpoint:
    """The file, as a checkpoint whose state is one network, "net"."""
    must_exist(path, "--checkpoint")
    with opened_tensors(path, "weights", VERSION, "holds other weights than this script's `export` writes") as contents:
        about, tensors = contents
        state = {"net": tensors}
        return SavedCheckpoint(path, about["script"], about["step"], about["config"], about["metadata"], state)


@contextmanager
def opened_tensors(
    path: Path, kind: str, version: int, foreign: str
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """The JSON and the tensors of a file of this `kind`. If they make no sense in here, it is called damaged.

    `foreign` is what to say of any other file.
    """
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("quintet", "{}"))
            if about.get("format") != kind:
                raise InputError(f"{path} {foreign}")
            if about["version"] > version:
                raise InputError(f"{path} has format version {about['version']}, above {version}: upgrade Quintet")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        yield about, tensors
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)})") from None


def write_weights_file(
    path: Path, saved: SavedCheckpoint, config: type[RunConfig], open_file: Opener = atomic_write
) -> None:
    """Write the "net" of the checkpoint `saved`, whose training config is of the class `config`."""
    # The file is for sharing, and a path says more of its maker than of the model.
    paths = {name for name, kind in field_types(config).items() if "Path" in str(kind)}
    about: dict[str, Any] = {
        "format": "weights",
        "version": VERSION,
        "script": saved.script,
        "step": saved.step,
        "config": {name: _without_folders(name, value) for name, value in saved.config.items() if name not in paths},
        "metadata": saved.metadata,
    }
    tensors = {name: value.detach().cpu().contiguous() for name, value in saved.state["net"].items()}
    with open_file(path) as file:
        file.write(require("safetensors.torch").save(tensors, metadata={"quintet": json.dumps(about)}))


def _without_folders(name: str, value: Any) -> Any:
    """A setting that is text may name a file too, as GVS's --classes does. A --vae's folder is kept absolute."""
    if not isinstance(value, str) or (name == "vae" and not Path(value).is_absolute()):
        return value
    return Path(value).name
