"""The function that KimRass/DDPM's weights stand for, in plain tensor operations keyed by that repository's names.

Two levels of two blocks; attention at the second. A tensor is made up, at random, when it is first used.
"""

import torch
import torch.nn.functional as F


class OriginalUNet:
    def __init__(self):
        self.state, self.rng = {}, torch.Generator().manual_seed(0)

    def tensors(self, name, *shape):
        if f"model.{name}.weight" not in self.state:
            weight = torch.randn(shape, generator=self.rng)
            self.state[f"model.{name}.weight"] = weight / weight[0].numel() ** 0.5 if len(shape) > 1 else 1 + weight / 5
            self.state[f"model.{name}.bias"] = torch.randn(shape[0], generator=self.rng) / 5
        return self.state[f"model.{name}.weight"], self.state[f"model.{name}.bias"]

    def conv(self, name, x, width, side=3, stride=1):
        return F.conv2d(x, *self.tensors(name, width, x.shape[1], side, side), stride, side // 2)

    def linear(self, name, x, width):
        return F.linear(x, *self.tensors(name, width, x.shape[1]))

    def norm(self, name, x):
        return F.group_norm(x, 32, *self.tensors(name, x.shape[1]), eps=1e-5)

    def block(self, name, x, time, width, attention):
        h = self.conv(f"{name}.block1.2", F.silu(self.norm(f"{name}.block1.0", x)), width)
        h = h + self.linear(f"{name}.temb_proj.1", F.silu(time), width)[..., None, None]
        h = self.conv(f"{name}.block2.3", F.silu(self.norm(f"{name}.block2.0", h)), width)
        h = h + (x if x.shape[1] == width else self.conv(f"{name}.shortcut", x, width, 1))
        if not attention:
            return h
        normed = self.norm(f"{name}.attn.group_norm", h)
        q, k, v = (self.conv(f"{name}.attn.proj_{part}", normed, width, 1).flatten(2) for part in "qkv")
        weights = (torch.einsum("bci,bcj->bij", q, k) / width**0.5).softmax(2)
        return h + self.conv(f"{name}.attn.proj", torch.einsum("bij,bcj->bci", weights, v).reshape(h.shape), width, 1)

    def __call__(self, x, t):
        angles = torch.arange(1000)[:, None] * 10_000 ** (-torch.arange(16, dtype=torch.float64) / 16)
        table = torch.view_as_real(torch.complex(angles.sin(), angles.cos())).flatten(1).float()  # interleaved
        self.state["model.time_embedding.timembedding.0.weight"] = table
        time = self.linear("time_embedding.timembedding.1", table[t], 128)
        time = self.linear("time_embedding.timembedding.3", F.silu(time), 128)
        skips = [self.conv("head", x, 32)]
        for index, width in enumerate([32, 32, None, 64, 64]):
            name, h = f"downblocks.{index}", skips[-1]
            skips.append(
                self.block(name, h, time, width, width == 64) if width else self.conv(f"{name}.main", h, 32, 3, 2)
            )
        h = self.block("middleblocks.1", self.block("middleblocks.0", skips[-1], time, 64, True), time, 64, False)
        for index, width in enumerate([64, 64, 64, None, 32, 32, 32]):
            if width:
                h = self.block(f"upblocks.{index}", torch.cat([h, skips.pop()], 1), time, width, width == 64)
            else:
                h = self.conv(f"upblocks.{index}.main", h.repeat_interleave(2, 2).repeat_interleave(2, 3), 64)
        return self.conv("tail.2", F.silu(self.norm("tail.0", h)), 3)
