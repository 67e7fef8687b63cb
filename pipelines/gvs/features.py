"""The network of the perceptual loss and the Frechet distance."""

from pathlib import Path

from common.errors import require
from models.gvs.perceptual import Perceptual, VggTaps
from pipelines.pretrained import load_timm


def load_perceptual(name: str, weights: Path | None, remedy: str) -> Perceptual:
    """The perceptual loss on a timm network. If it cannot be loaded, the message ends with `remedy`."""
    net = load_timm(name, weights, remedy, features_only=not name.startswith("vgg"))
    return Perceptual(VggTaps(net.features) if name.startswith("vgg") else net, net.pretrained_cfg)


def is_downloaded(name: str) -> bool:
    """Whether the Hugging Face cache holds this timm network."""
    return isinstance(require("huggingface_hub").try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str)
