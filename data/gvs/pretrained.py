"""Loading the network of the perceptual loss and the Frechet distance. It is never left with random weights."""

from pathlib import Path
from typing import Any

from common.checkpoint_file import read_weights
from common.errors import InputError, first_line, require
from common.files import must_exist
from models.gvs.perceptual import Perceptual, VggTaps


def load_perceptual(name: str, weights: Path | None, remedy: str) -> Perceptual:
    """`name` is timm's. Its weights come from the file if there is one, else from the Hugging Face hub."""
    timm = require("timm")
    how: dict[str, Any] = {"pretrained_cfg_overlay": {"file": str(weights)}} if weights else {}
    if weights:
        must_exist(weights)
        if weights.suffix != ".safetensors":
            read_weights(weights)  # refuses a file that holds more than tensors
    try:
        net = timm.create_model(name, pretrained=True, features_only=not name.startswith("vgg"), **how)
    except Exception as error:  # an unknown name, other weights, or whatever the hub's client raises
        raise InputError(
            f"timm cannot load {name} from {weights or 'the hub'} ({first_line(error)}): {remedy}"
        ) from None
    return Perceptual(VggTaps(net.features) if name.startswith("vgg") else net, net.pretrained_cfg)


def is_downloaded(name: str) -> bool:
    return isinstance(require("huggingface_hub").try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str)
