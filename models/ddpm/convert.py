"""Our network and process to and from the tensors and configs of diffusers and of KimRass/DDPM."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from models.ddpm.diffusion import Process
from models.ddpm.unet import Architecture, UNet

Weights = dict[str, Tensor]
Json = dict[str, Any]

SCHEDULES = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
PREDICTIONS = {"noise": "epsilon", "v": "v_prediction"}
VARIANCES = {"fixed_small": "small", "fixed_small_log": "small", "fixed_large": "large"}

# Our name: (diffusers', KimRass/DDPM's).
OUTER_LAYERS = {
    "time.0": ("time_embedding.linear_1", "time_embedding.timembedding.1"),
    "time.2": ("time_embedding.linear_2", "time_embedding.timembedding.3"),
    "label": ("class_embedding", ""),
    "stem": ("conv_in", "head"),
    "head.0": ("conv_norm_out", "tail.0"),
    "head.2": ("conv_out", "tail.2"),
}
BLOCK_LAYERS = {
    "norm1": ("norm1", "block1.0"),
    "conv1": ("conv1", "block1.2"),
    "time": ("time_emb_proj", "temb_proj.1"),
    "norm2": ("norm2", "block2.0"),
    "conv2": ("conv2", "block2.3"),
    "shortcut": ("conv_shortcut", "shortcut"),
}
ATTENTION_LAYERS = {
    "norm": ("group_norm", "group_norm"),
    "q": ("to_q", "proj_q"),
    "k": ("to_k", "proj_k"),
    "v": ("to_v", "proj_v"),
    "out": ("to_out.0", "proj"),
}
OLD_DIFFUSERS_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
DIFFUSERS = 0  # places in the pairs above
ORIGINAL = 1

# Settings that change the function without always changing a tensor, and the only value of each that we implement.
FIXED_UNET_SETTINGS = {
    "_class_name": "UNet2DModel",
    "act_fn": "silu",
    "add_attention": True,
    "attn_norm_num_groups": None,
    "center_input_sample": False,
    "class_embed_type": None,
    "downsample_type": "conv",
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2D",
    "resnet_time_scale_shift": "default",
    "time_embedding_dim": None,
    "time_embedding_type": "positional",
    "upsample_type": "conv",
}
FIXED_SCHEDULER_SETTINGS = {
    "clip_sample_range": 1.0,
    "rescale_betas_zero_snr": False,
    "thresholding": False,
    "trained_betas": None,
}


def _layer_names(arch: Architecture) -> dict[str, tuple[str, str]]:
    """Every layer that the network may have, with its two foreign names. Both count up-levels from the deepest."""

    def blocks() -> Iterator[tuple[str, str, int, str]]:
        n = arch.blocks
        for level in range(len(arch.widths)):
            for j in range(n):
                yield f"down.{level * n + j}", f"down_blocks.{level}", j, f"downblocks.{level * (n + 1) + j}"
            for j in range(n + 1):
                yield f"up.{level * (n + 1) + j}", f"up_blocks.{level}", j, f"upblocks.{level * (n + 2) + j}"
        for j in range(2):
            yield f"middle.{j}", "mid_block", j, f"middleblocks.{j}"

    names = dict(OUTER_LAYERS)
    for ours, level, j, original in blocks():
        for layer, (a, b) in BLOCK_LAYERS.items():
            names[f"{ours}.{layer}"] = f"{level}.resnets.{j}.{a}", f"{original}.{b}"
        for layer, (a, b) in ATTENTION_LAYERS.items():
            names[f"{ours}.attention.{layer}"] = f"{level}.attentions.{j}.{a}", f"{original}.attn.{b}"
    for i in range(len(arch.widths) - 1):
        down = (i + 1) * (arch.blocks + 1) - 1
        up = (i + 1) * (arch.blocks + 2) - 1
        names[f"downsample.{i}"] = f"down_blocks.{i}.downsamplers.0.conv", f"downblocks.{down}.main"
        names[f"upsample.{i}"] = f"up_blocks.{i}.upsamplers.0.conv", f"upblocks.{up}.main"
    return names


def _foreign_keys(arch: Architecture, dialect: int) -> Iterator[tuple[str, torch.Size, list[str]]]:
    """Each of our tensors, its shape, and the foreign tensors that it is made of: three for qkv, else one."""
    names = _layer_names(arch)
    with torch.device("meta"):  # a config may claim any size
        template = UNet(arch).state_dict()
    for key, tensor in template.items():
        layer, _, kind = key.rpartition(".")
        parts = [layer[:-3] + part for part in "qkv"] if layer.endswith("qkv") else [layer]
        yield key, tensor.shape, [f"{names[part][dialect]}.{kind}" for part in parts]


def _import(foreign: Weights, arch: Architecture, dialect: int) -> Weights:
    weights = {}
    unused = dict(foreign)
    for key, shape, sources in _foreign_keys(arch, dialect):
        missing = [source for source in sources if source not in unused]
        if missing:
            raise InputError(f"the weights lack {missing[0]}")
        tensor = torch.cat([unused.pop(source) for source in sources])
        if tensor.shape not in (shape, (*shape, 1, 1)):  # a 1x1 convolution is a matrix
            raise InputError(f"{sources[0]} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
        weights[key] = tensor.reshape(shape).float()
    if unused:
        raise InputError(f"our U-Net has no place for {next(iter(unused))}")
    return weights


def to_diffusers(weights: Weights, arch: Architecture) -> tuple[Json, Weights]:
    """The config and tensors of the same UNet2DModel."""
    attention = ["Attn" if level in arch.attention_levels else "" for level in range(len(arch.widths))]
    config = {
        "_class_name": "UNet2DModel",
        "sample_size": arch.image_shape[1:] if arch.image_width else arch.image_size,
        "in_channels": arch.channels,
        "out_channels": arch.channels,
        "block_out_channels": arch.widths,
        "layers_per_block": arch.blocks,
        "norm_num_groups": arch.groups,
        "dropout": arch.dropout,
        "down_block_types": [f"{kind}DownBlock2D" for kind in attention],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(attention)],
        "num_class_embeds": len(arch.classes) + 1 if arch.classes else None,
        # These five differ from diffusers' defaults, and a wrong one would load without complaint.
        "attention_head_dim": arch.head_width,
        "flip_sin_to_cos": False,
        "freq_shift": arch.frequency_shift,
        "downsample_padding": arch.downsample_padding,
        "norm_eps": arch.norm_eps,
    }
    tensors = {
        target: part.clone(memory_format=torch.contiguous_format)
        for key, _, targets in _foreign_keys(arch, DIFFUSERS)
        for target, part in zip(targets, weights[key].chunk(len(targets)), strict=True)
    }
    return config, tensors


def without_labels(weights: Weights, arch: Architecture) -> tuple[Weights, Architecture]:
    """The unconditional network inside a conditional one: its "no label" vector is just more bias."""
    if not arch.classes:
        return weights, arch
    weights = dict(weights)
    weights["time.2.bias"] = weights["time.2.bias"] + weights.pop("label.weight")[-1]
    return weights, replace(arch, classes=())


def with_classes(weights: Weights, arch: Architecture, classes: tuple[str, ...]) -> Weights:
    """For a network with other classes. One of the same name keeps its vector, and a new one starts as "no label"."""
    if not set(classes) & set(arch.classes):
        return without_labels(weights, arch)[0]
    no_label = len(arch.classes)
    row_of = {name: row for row, name in enumerate(arch.classes)}
    rows = [row_of.get(name, no_label) for name in classes]
    return weights | {"label.weight": weights["label.weight"][[*rows, no_label]]}


def to_diffusers_scheduler(process: Process, variance: str) -> Json:
    """The config of the same DDPMScheduler."""
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": process.timesteps,
        "beta_start": process.linear_ends[0],
        "beta_end": process.linear_ends[1],
        "beta_schedule": SCHEDULES[process.schedule],
        "prediction_type": PREDICTIONS[process.prediction],
        "variance_type": f"fixed_{variance}",
        "clip_sample": process.clip,
        "timestep_spacing": "trailing",
    }


def _require(config: Json, name: str, allowed: list[Any], default: Any) -> Any:
    value = config.get(name, default)
    if value not in allowed:
        raise InputError(f"{name} is {value!r}, and only {' or '.join(map(repr, allowed))} is supported")
    return value


def from_diffusers(config: Json, tensors: Weights, classes: tuple[str, ...] = ()) -> tuple[Weights, Architecture]:
    """The inverse of `to_diffusers`. A setting that `config` leaves out has diffusers' default."""
    for name, value in FIXED_UNET_SETTINGS.items():
        _require(config, name, [value], value)
    _require(config, "num_class_embeds", [len(classes) + 1 if classes else None], None)
    size = config["sample_size"]
    height, width = size if isinstance(size, list | tuple) else (size, size)
    attention = ["Attn" if kind.startswith("Attn") else "" for kind in config["down_block_types"]]
    _require(config, "down_block_types", [[f"{kind}DownBlock2D" for kind in attention]], None)
    _require(config, "up_block_types", [[f"{kind}UpBlock2D" for kind in reversed(attention)]], None)
    arch = Architecture(
        image_size=int(height),
        image_width=None if width == height else int(width),
        channels=_require(config, "in_channels", [1, 3], 3),
        widths=tuple(config["block_out_channels"]),
        blocks=_require(config, "layers_per_block", list(range(1, 9)), 2),
        attention_levels=tuple(level for level, kind in enumerate(attention) if kind),
        groups=config.get("norm_num_groups", 32),
        dropout=config.get("dropout", 0.0),
        classes=classes,
        frequency_shift=config.get("freq_shift", 0),
        downsample_padding=_require(config, "downsample_padding", [0, 1], 1),
        norm_eps=config.get("norm_eps", 1e-5),
        head_width=config.get("attention_head_dim", 8),
    )
    _require(config, "out_channels", [arch.channels], 3)
    if arch.head_width and any(arch.widths[level] % arch.head_width for level in (*arch.attention_levels, -1)):
        raise InputError(f"attention_head_dim {arch.head_width} does not divide the widths that have attention")
    old_names = re.compile(rf"(?<=\.)({'|'.join(OLD_DIFFUSERS_NAMES)})(?=\.)")
    renamed = {old_names.sub(lambda old: OLD_DIFFUSERS_NAMES[old[0]], key): value for key, value in tensors.items()}
    weights = _import(renamed, arch, DIFFUSERS)
    if config.get("flip_sin_to_cos", True):  # their cosines come first
        weights["time.0.weight"] = weights["time.0.weight"].roll(arch.widths[0] // 2, dims=1)
    return weights, arch


def from_diffusers_scheduler(config: Json) -> Process:
    """The inverse of `to_diffusers_scheduler`."""
    for name, value in FIXED_SCHEDULER_SETTINGS.items():
        _require(config, name, [value], value)
    if "beta_schedule" not in config:
        raise InputError(f"its scheduler, {config.get('_class_name')}, is not a DDPM's")
    schedule = _require(config, "beta_schedule", list(SCHEDULES.values()), None)
    default = "epsilon" if config.get("predict_epsilon", True) else "sample"  # the key before prediction_type
    prediction = _require(config, "prediction_type", list(PREDICTIONS.values()), default)
    return Process(
        timesteps=int(config.get("num_train_timesteps", 1000)),
        schedule="linear" if schedule == "linear" else "cosine",
        prediction="noise" if prediction == "epsilon" else "v",
        beta_range=(config.get("beta_start", 1e-4), config.get("beta_end", 0.02)) if schedule == "linear" else None,
        clip=_require(config, "clip_sample", [True, False], True),
        variance=VARIANCES[_require(config, "variance_type", list(VARIANCES), "fixed_small")],
    )


def from_original(contents: Any, image_size: int) -> tuple[Weights, Architecture, Process]:
    """KimRass/DDPM's `ckpt.pth` or bare state dict. It records no config, so its tensors' shapes have to tell."""
    state = contents.get("model", contents) if isinstance(contents, dict) else None
    if not isinstance(state, dict):
        state = {}
    tensors = {re.sub(r"^((module|_orig_mod|model)\.)+", "", str(key)): value for key, value in state.items()}
    table = tensors.pop("time_embedding.timembedding.0.weight", None)  # its sinusoids, which we compute
    if table is None:
        raise InputError("it is neither a checkpoint of this script nor one of KimRass/DDPM")

    # Its down blocks lie in one list, with a downsampling layer after each level's blocks.
    matches = [re.fullmatch(r"downblocks\.(\d+)\.main\.bias", key) for key in tensors]
    downsamples = sorted(int(match[1]) for match in matches if match)
    blocks = downsamples[0]
    firsts = [f"downblocks.{level * (blocks + 1)}" for level in range(len(downsamples) + 1)]
    arch = Architecture(
        image_size=image_size,
        channels=tensors["head.weight"].shape[1],
        widths=tuple(len(tensors[f"{first}.block1.2.bias"]) for first in firsts),
        blocks=blocks,
        attention_levels=tuple(level for level, first in enumerate(firsts) if f"{first}.attn.proj.bias" in tensors),
        frequency_shift=0,
        downsample_padding=1,
        norm_eps=1e-5,
    )
    weights = _import(tensors, arch, ORIGINAL)
    interleaved = weights["time.0.weight"]  # its inputs are sin, cos, sin, cos, ...
    weights["time.0.weight"] = torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], dim=1)
    return weights, arch, Process(timesteps=len(table), beta_range=(1e-4, 0.02))
