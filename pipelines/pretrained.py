"""Pretrained networks from timm."""

from pathlib import Path
from typing import Any

import torch

from common.checkpoint_file import read_weights
from common.errors import InputError, first_line, require
from common.runtime.files import must_exist


def load_timm(name: str, weights: Path | None, remedy: str, **options: Any) -> Any:
    """A timm network with the weights in that file, or else the Hugging Face hub's. None is ever left random."""
    timm = require("timm")
    if weights:
        must_exist(weights)
        options["pretrained_cfg_overlay"] = {"file": str(weights)}
        if weights.suffix != ".safetensors":
            read_weights(weights)  # refuses a file that holds more than tensors
    try:
        with torch.random.fork_rng(devices=[]):  # the caller's own networks start alike with and without this one
            net = timm.create_model(name, pretrained=True, **options)
            # timm passes over what a file lacks. Such weights are random, so they differ when it is loaded again.
            again = timm.create_model(name, pretrained=True, **options) if weights else net
        for (key, one), other in zip(net.named_parameters(), again.parameters(), strict=True):
            if not torch.equal(one, other):
                raise ValueError(f"it has no {key}")
    except Exception as error:  # an unknown name, other weights, or whatever the hub's client raises
        problem = f"timm cannot load {name} from {weights or 'the hub'} ({first_line(error)})"
        raise InputError(f"{problem}: {remedy}") from None
    return net
