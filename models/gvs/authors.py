"""The weights of github.com/tedyhabtegebrial/gvsnet in our networks, with that code's conventions for pixels.

The networks have the same shapes. But weights learn the conventions that they were trained with, so these keep them.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from models.gvs.architecture import Architecture
from models.gvs.generator import UNetDecoder
from models.gvs.layers import SpectralConv
from models.gvs.model import GVS
from models.gvs.warps import Turn, Warp

Weights = dict[str, Tensor]

UNET = "sun.conv_net.discriptor_net"
HEAD = "sun.conv_net.blending_alpha_seg_beta_pred"
SPADE_BLOCKS = ("head_0", "G_middle_0", "G_middle_1", "up_0", "up_1", "up_2", "up_3", "up_4")
ONLY_FOR_TRAINING = ("discriminator.", "vgg_loss.")


class AuthorsWarp(Turn):
    """Their pixels' centres are whole numbers, and their grid spans the corners' centres but is sampled as if not.

    So even an unmoved camera zooms out by a pixel. Outside the map is zero, and planes behind the camera are drawn.
    """

    padding = "zeros"

    def __init__(self, camera: Tensor, rotation: Tensor, t: Tensor, rho: Tensor, size: tuple[int, ...]) -> None:
        sides = camera.new_tensor([size[1], size[0]])
        super().__init__(camera + F.pad(0.5 / sides, (2, 0)), rotation, t, rho, size)
        self.grid = self.grid * sides / (sides - 1)
        self.inverse_depth = self.inverse_depth * self.in_front
        self.in_front = torch.ones_like(self.in_front)


class AuthorsGVS(GVS):
    """Our model, set to compute what theirs does. It is for rendering: spectral norm is folded into its weights."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        assert isinstance(self.generator.decoder, UNetDecoder)
        self.generator.encoder.antialias = False
        self.generator.translator.shrinking = "nearest"
        self.generator.decoder.align_corners = True
        for module in list(self.modules()):
            for name, layer in module.named_children():
                if isinstance(layer, SpectralConv):
                    setattr(module, name, _plain(layer))

    def warp(self, camera: Tensor, pose: Tensor, size: tuple[int, ...]) -> Warp:
        """Their one warp, for any pose."""
        pose = pose[None].to(camera.device)
        return AuthorsWarp(camera[None], pose[..., :3], pose[..., 3], self.arch.inverse_depths(camera.device), size)


def _plain(layer: SpectralConv) -> nn.Conv2d:
    size = layer.kernel_size[0]
    return nn.Conv2d(
        layer.in_channels, layer.out_channels, size, layer.stride[0], size // 2, bias=layer.bias is not None
    )


def from_authors(contents: object) -> tuple[AuthorsGVS, bool]:
    """The model in their gvsnet_model.pt or sun_model.pt, and whether it can paint. Shapes tell the architecture."""
    theirs = _as_whole_model(contents)
    paints = "spade_ltn.fc.weight" in theirs
    net = AuthorsGVS(_architecture(theirs, paints))

    ours = net.state_dict()
    for layer, sources in _layers() if paints else _sun_layers():
        for key in [key for key in ours if key.rpartition(".")[0] == layer]:
            kind = key.rpartition(".")[2]
            parts = [_take(theirs, source, kind) for source in sources]
            ours[key] = torch.cat(parts) if len(parts) > 1 else parts[0]
    if theirs:
        raise InputError(f"our networks have no place for its {next(iter(theirs))}")

    if paints:
        ours["generator.encoder.of_moments.weight"].zero_()
        pixels = math.prod(net.generator.translator.sizes[0])
        for kind in ("weight", "bias"):  # their rows are ordered (C, h, w), and ours (h, w, C)
            key = f"generator.translator.seed.{kind}"
            ours[key] = ours[key].unflatten(0, (-1, pixels)).transpose(0, 1).flatten(0, 1)
    net.load_state_dict(ours)
    return net.eval().requires_grad_(False), paints


def _as_whole_model(contents: object) -> Weights:
    """Without what DDP and training add. A file of the uplifting network alone gets its prefix."""
    theirs = {}
    for key, value in contents.items() if isinstance(contents, dict) else ():
        name = str(key).removeprefix("module.")
        if not name.startswith(ONLY_FOR_TRAINING):
            theirs[f"sun.{name}" if name.startswith("conv_net.") else name] = value
    if f"{UNET}.conv_block_1.conv_0.weight" not in theirs:
        raise InputError("it is neither a checkpoint of this script nor the weights of tedyhabtegebrial/gvsnet")
    return theirs


def _architecture(theirs: Weights, paints: bool) -> Architecture:
    """What the shapes cannot tell has their defaults: square pictures, and the distances of the planes."""

    def shape(layer: str) -> torch.Size:
        return theirs[f"{layer}.weight" if f"{layer}.weight" in theirs else f"{layer}.weight_orig"].shape

    classes = shape(f"{UNET}.conv_block_1.conv_0")[1]
    layers = shape("spade_ltn.head_0.norm_0.mlp_shared.0")[1] // classes if paints else Architecture.num_layers
    outputs = shape(f"{HEAD}.5.conv_1")[0]  # D K + (K - 1) C + D
    sun = {
        "num_classes": classes,
        "num_layers": layers,
        "num_planes": (outputs - (layers - 1) * classes) // (layers + 1),
        "sun_widths": tuple(shape(f"{UNET}.conv_block_{level + 1}.conv_0")[0] for level in range(7)),
        "mpi_encoder_features": shape(f"{UNET}.out_conv.conv_1")[0],
    }
    if not paints:
        return Architecture(**sun, ngf=1)  # type: ignore[arg-type]

    ngf = shape("encoder.layer1.0")[0]
    seed_values, z_dim = shape("spade_ltn.fc")
    seed_side = math.isqrt(seed_values // (16 * ngf))
    if 16 * ngf * seed_side**2 != seed_values:
        raise InputError("it was trained on pictures that are not square, whose size it does not record")
    is_deepest = "spade_ltn.up_4.conv_0.bias" in theirs
    side = seed_side * 2 ** (7 if is_deepest else 5)
    return Architecture(
        **sun,  # type: ignore[arg-type]
        height=side,
        width=side,
        feats_per_layer=shape("spade_ltn.conv_img")[0] // layers,
        ngf=ngf,
        num_upsampling_layers="most" if is_deepest else "normal",
        spade_k_size=shape("spade_ltn.head_0.norm_0.mlp_gamma")[-1],
        z_dim=z_dim,
    )


def _take(theirs: Weights, layer: str, kind: str) -> Tensor:
    """Remove one tensor. With spectral norm, the weight is what torch's gives in evaluation: W / (u . W v)."""
    if kind != "weight" or f"{layer}.weight_orig" not in theirs:
        return theirs.pop(f"{layer}.{kind}")
    weight, u, v = (theirs.pop(f"{layer}.weight_{part}") for part in ("orig", "u", "v"))
    return weight / (u @ weight.flatten(1) @ v)


def _sun_layers() -> Iterator[tuple[str, list[str]]]:
    """Each layer of ours, and the layers of theirs that are stacked to make it."""
    pairs = {"after": f"{UNET}.out_conv", "head.1": f"{HEAD}.3"}
    for level in range(7):
        pairs[f"down.{level}"] = f"{UNET}.conv_block_{level + 1}"
        yield f"sun.body.up.{level}.0", [f"{UNET}.up_conv_{7 - level}.conv_0"]
    for ours, block in pairs.items():
        yield f"sun.body.{ours}.0", [f"{block}.conv_0"]
        yield f"sun.body.{ours}.2", [f"{block}.conv_1"]

    residual = ("sun.conv_net.base_res_layers.0", "sun.conv_net.base_res_layers.1", f"{HEAD}.0", f"{HEAD}.1")
    for index, block in enumerate(residual):
        yield f"sun.body.blocks.{index}.0", [f"{block}.conv_1"]
        yield f"sun.body.blocks.{index}.2", [f"{block}.conv_2"]
    for ours, layer in {"head.0": "2", "head.2": "4", "head.3.0": "5.conv_0", "out": "5.conv_1"}.items():
        yield f"sun.body.{ours}", [f"{HEAD}.{layer}"]


def _layers() -> Iterator[tuple[str, list[str]]]:
    """The same for the whole model. A layer that an architecture lacks is passed over."""
    yield from _sun_layers()
    for level in range(6):
        yield f"generator.encoder.body.{level}.0", [f"encoder.layer{level + 1}.0"]
    yield "generator.encoder.of_body", ["encoder.fc_mu", "encoder.fc_var"]

    yield "generator.translator.seed", ["spade_ltn.fc"]
    yield "generator.translator.out", ["spade_ltn.conv_img"]
    for index, name in enumerate(SPADE_BLOCKS):
        ours = f"generator.translator.blocks.{index}"
        for role, suffix in {"first": "0", "second": "1", "skip": "s"}.items():
            norm = f"spade_ltn.{name}.norm_{suffix}"
            yield f"{ours}.{role}", [f"spade_ltn.{name}.conv_{suffix}"]
            yield f"{ours}.before_{role}.norm", [f"{norm}.param_free_norm"]
            yield f"{ours}.before_{role}.of_maps.0", [f"{norm}.mlp_shared.0"]
            yield f"{ours}.before_{role}.of_maps.2", [f"{norm}.mlp_gamma", f"{norm}.mlp_beta"]

    for level in range(5):
        yield f"generator.decoder.down.{level}.0", [f"adn.layer_{level}.conv_1.0"]
        yield f"generator.decoder.up.{level}.0", [f"adn.decoder_{4 - level}.conv_1.0"]
    yield "generator.decoder.out", ["adn.output_conv.conv_1.0"]
