"""The semantic uplifting network (SUN): from one label map to layered semantics on the planes of an MPI."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from models.batch_norm import SyncedBatchNorm
from models.gvs.architecture import Architecture
from models.gvs.layers import conv, one_hot, resized, with_coordinates
from models.gvs.renderer import MPI
from models.gvs.surfaces import DIRECTIONS, RAY_CHANNELS, mpi_of_surfaces, nearness_of_layers, with_extents, with_rays


def _convs(*widths: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    """Each with a ReLU. Only the first is strided."""
    layers = nn.Sequential()
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        layers.append(conv(inputs, outputs, size, stride if index == 0 else 1))
        layers.append(nn.ReLU(inplace=True))
    return layers


class PaperUNet(nn.Module):
    """The paper's encoder and decoder, with a residual head: (B, inputs, H, W) to (B, outputs, H, W)."""

    def __init__(self, inputs: int, outputs: int, widths: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _convs(before, width, width, size=5 if level < 2 else 3, stride=2)
            for level, (before, width) in enumerate(pairwise((inputs, *widths)))
        )
        ups = [*(min(2 * width + 4 * widths[0], widths[-1]) for width in reversed(widths[1:-1])), features, features]
        joined = [widths[-1], *(up + skip for up, skip in zip(ups, reversed(widths[:-1]), strict=False))]
        self.up = nn.ModuleList(_convs(*pair) for pair in zip(joined, ups, strict=True))
        self.after = _convs(features, features, features)
        self.blocks = nn.ModuleList(_convs(features, max(features // 2, 1), features) for _ in range(4))
        half = outputs // 2
        self.head = nn.Sequential(
            SyncedBatchNorm(features),
            _convs(features, half, half),
            SyncedBatchNorm(half),
            _convs(half, outputs),
        )
        self.out = conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        levels = [x]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        x = levels.pop()
        for stage in self.up:
            skip = levels.pop()
            x = stage(resized(x, skip.shape[2:]))
            if levels:  # the input itself gives only its size
                x = torch.cat([x, skip], dim=1)
        x = self.after(x)
        for block in self.blocks:
            x = x + block(x)
        return self.out(self.head(x))


class SmallUNet(nn.Module):
    """For a CPU. It is told where each pixel is, because the ground's depth depends on that alone."""

    def __init__(self, inputs: int, outputs: int, widths: tuple[int, ...]) -> None:
        super().__init__()

        def unit(before: int, width: int, stride: int = 1) -> list[nn.Module]:
            return [conv(before, width, 3, stride), nn.GroupNorm(math.gcd(width, 4), width), nn.ReLU(inplace=True)]

        self.down = nn.ModuleList([nn.Sequential(*unit(inputs + 2, widths[0]))])
        self.down.extend(nn.Sequential(*unit(a, b, 2), *unit(b, b)) for a, b in pairwise(widths))
        ups = [max(width, widths[1]) for width in reversed(widths)]
        skips = reversed(widths[:-1])
        self.up = nn.ModuleList(
            nn.Sequential(*unit(a + skip, b)) for (a, b), skip in zip(pairwise(ups), skips, strict=True)
        )
        self.out = conv(ups[-1], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = with_coordinates(x)
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for stage, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([resized(x, skip.shape[2:]), skip], dim=1))
        # The 1x1 convolution as a product, which comes out plane by plane, as the renderer wants it.
        matrix = self.out.weight.permute(0, 2, 3, 1).flatten(1).expand(len(x), -1, -1)
        bias = self.out.get_parameter("bias")[:, None]
        return torch.baddbmm(bias, matrix, x.flatten(2)).unflatten(2, x.shape[2:])


class Uplifter(nn.Module):
    """Labels (B, H, W), of any size, to an MPI."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        if arch.flat:  # one opaque plane needs no weights
            return

        classes = arch.num_classes
        planes = arch.num_planes
        layers = arch.num_layers
        code = arch.embedding_size or classes
        if arch.has_surfaces:
            self.parts = [layers - 1, (layers - 1) * classes, layers + 1]  # thicknesses, hidden layers and depths
            inputs = 2 * classes + DIRECTIONS + (RAY_CHANNELS if arch.sun == "rays" else 0)
            self.body: SmallUNet | PaperUNet = SmallUNet(inputs, sum(self.parts), arch.sun_widths)
            return

        self.parts = [planes * layers, (layers - 1) * code, planes]  # association, hidden layers and alpha
        self.encode = nn.Sequential()
        self.decode = nn.Sequential()
        if code != classes:  # for sets with many classes
            widths = classes, classes, round(0.8 * classes + 0.2 * code), (classes + code) // 2, code
            self.encode = _convs(*widths, size=1)[:-1]
            if layers > 1:
                self.decode = _convs(*reversed(widths), size=1)[:-1]
        self.body = (
            PaperUNet(code, sum(self.parts), arch.sun_widths, arch.mpi_encoder_features)
            if arch.sun == "paper"
            else SmallUNet(code, sum(self.parts), arch.sun_widths)
        )
        # Start with equal weights on all planes, or the far ones get no gradient; and with the input's layer on top.
        assert self.body.out.bias is not None
        association, _, alpha = self.body.out.bias.detach().split(self.parts)
        association[::layers] += 2
        alpha.copy_(-torch.arange(planes - 1, -1, -1).clamp(min=1).log())

    def forward(self, labels: Tensor, camera: Tensor | None = None) -> MPI:
        """Only `--sun rays` looks at the `camera` (B, 4). The others have learned their training data's."""
        front = one_hot(labels, self.arch.num_classes)
        if self.arch.flat:
            opaque = torch.ones_like(front[:, :1])
            return MPI(front[:, None], opaque, opaque[:, None])
        if self.arch.has_surfaces:
            return self._through_surfaces(labels, front, camera)
        association, hidden, alpha = self.body(self.encode(front)).contiguous().split(self.parts, dim=1)
        layers = front[:, None]
        behind = self.arch.num_layers - 1
        if behind:
            logits = self.decode(hidden.unflatten(1, (behind, -1)).flatten(0, 1)).unflatten(0, (-1, behind))
            layers = torch.cat([layers, logits.float().softmax(2)], dim=1)
        return MPI(layers, alpha.float().sigmoid(), association.float().unflatten(1, (-1, behind + 1)).softmax(2))

    def _through_surfaces(self, labels: Tensor, front: Tensor, camera: Tensor | None) -> MPI:
        classes = self.arch.num_classes
        if camera is None or self.arch.sun == "surfaces":
            camera = front.new_full((len(labels), 4), 0.5)  # square, with a 90 degree field
        inputs = with_extents(labels, classes)
        if self.arch.sun == "rays":
            inputs = with_rays(inputs, camera)

        thicknesses, hidden, depths = self.body(inputs).float().split(self.parts, dim=1)
        behind = hidden.unflatten(1, (self.arch.num_layers - 1, classes)).softmax(2)
        layers = torch.cat([front[:, None], behind], dim=1)
        return mpi_of_surfaces(layers, nearness_of_layers(depths, camera), thicknesses, self.arch.num_planes)
