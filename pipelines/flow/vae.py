"""A pretrained autoencoder from diffusers, such as Stable Diffusion's."""

import hashlib
import os
import re
import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError, first_line, require
from common.runtime.devices import full_fp32

PIXELS_AT_A_TIME = 2**18  # on a CPU; it takes about 1 GB
GPU_FACTOR = 8


class VAE:
    """Its latents are scaled to a deviation of about 1, as DiT's and SiT's are."""

    def __init__(self, net: Any, device: torch.device) -> None:
        self._net = net.eval().requires_grad_(False).to(device)
        self._device = device
        self.channels: int = net.config.latent_channels
        self.stride: int = 2 ** (len(net.config.block_out_channels) - 1)  # pixels along a latent's side
        self.scale: float = net.config.scaling_factor
        self.shift: float = net.config.shift_factor or 0.0

        digest = hashlib.blake2b(repr((self.scale, self.shift)).encode(), digest_size=8)
        for _, weight in sorted(net.state_dict().items()):
            digest.update(weight.flatten()[:1024].cpu().numpy().tobytes())
        self.checksum = digest.hexdigest()

    def _batch(self, pixels: int) -> int:
        return max(PIXELS_AT_A_TIME * (GPU_FACTOR if self._device.type == "cuda" else 1) // pixels, 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """(B, 1 or 3, H, W) in [-1, 1] to the means and deviations of the latents: (B, 2 channels, h, w) on the CPU."""
        moments = []
        with full_fp32(self._device):
            for some in images.split(self._batch(images.shape[2] * images.shape[3])):
                posterior = self._net.encode(some.to(self._device).expand(-1, 3, -1, -1)).latent_dist
                moments.append(torch.cat([posterior.mean - self.shift, posterior.std], dim=1).cpu() * self.scale)
        return torch.cat(moments)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """(B, channels, h, w) to pictures (B, 3, H, W) in about [-1, 1]."""
        batch = self._batch(latents.shape[2] * latents.shape[3] * self.stride**2)
        return torch.cat([self._net.decode(some / self.scale + self.shift).sample for some in latents.split(batch)])


@cache
def load_vae(name: str, device: torch.device) -> VAE:
    """`name` is an AutoencoderKL's folder, or its name on the Hugging Face hub."""
    is_folder = os.path.isdir(name)  # noqa: PTH112 (Path.is_dir may raise)
    looks_local = os.path.exists(name.partition("/")[0])  # noqa: PTH110
    if not is_folder and (looks_local or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)):  # a typo stays off the hub
        raise InputError(f"--vae {name} is no folder, and no name like stabilityai/sd-vae-ft-mse")

    diffusers = require("diffusers")
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # about diffusers' own call to the hub
            net = diffusers.AutoencoderKL.from_pretrained(name, use_safetensors=True, low_cpu_mem_usage=False)
    except Exception as error:  # the hub client's errors change with its HTTP library
        raise InputError(f"cannot load --vae {name} as an AutoencoderKL: {first_line(error)}") from None
    return VAE(net, device)
