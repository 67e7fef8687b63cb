"""The paper's networks as plain functions of a state dict in the authors' layout, written from their description.

Nothing here uses our networks or renderer. A tensor is made up, at random, when it is first asked for.
"""

import torch
import torch.nn.functional as F

CLASSES, LAYERS, PLANES, FEATURES, SIDE = 13, 3, 6, 5, 128
BASE, NGF = 2, 2  # theirs are 32 and 64


class AuthorsModel:
    def __init__(self):
        self.state = {}
        self.rng = torch.Generator().manual_seed(0)

    def tensor(self, key, *shape, spread=0.3):
        if key not in self.state:
            self.state[key] = spread * torch.randn(shape, generator=self.rng)
        return self.state[key]

    def conv(self, name, x, outputs, size=3, stride=1, spectral=False, bias=True):
        shape = (outputs, x.shape[1], size, size)
        spread = (2 / (x.shape[1] * size**2)) ** 0.5
        weight = self.tensor(f"{name}.weight_orig" if spectral else f"{name}.weight", *shape, spread=spread)
        if spectral:  # u and v have not converged, as after little training
            matrix = weight.flatten(1)
            if f"{name}.weight_u" not in self.state:
                v = F.normalize(torch.randn(matrix.shape[1], generator=self.rng) + matrix[0] / spread, dim=0)
                self.state |= {f"{name}.weight_u": F.normalize(matrix @ v, dim=0), f"{name}.weight_v": v}
            weight = weight / torch.dot(self.state[f"{name}.weight_u"], matrix.mv(self.state[f"{name}.weight_v"]))
        return F.conv2d(
            x, weight, self.tensor(f"{name}.bias", outputs, spread=0.1) if bias else None, stride, size // 2
        )

    def linear(self, name, x, outputs):
        weight = self.tensor(f"{name}.weight", outputs, x.shape[1], spread=x.shape[1] ** -0.5)
        return F.linear(x, weight, self.tensor(f"{name}.bias", outputs))

    def batch_norm(self, name, x, affine):
        width = x.shape[1]
        self.state[f"{name}.num_batches_tracked"] = torch.tensor(7)
        variance = self.state.setdefault(f"{name}.running_var", 0.5 + torch.rand(width, generator=self.rng))
        scale = [self.tensor(f"{name}.weight", width, spread=1), self.tensor(f"{name}.bias", width)] if affine else []
        return F.batch_norm(x, self.tensor(f"{name}.running_mean", width), variance, *scale)

    def sun(self, one_hot):
        def pair(name, x, width, size=3, stride=1):
            return self.conv(f"{name}.conv_1", self.conv(f"{name}.conv_0", x, width, size, stride).relu(), width, size)

        unet, head = "sun.conv_net.discriptor_net", "sun.conv_net.blending_alpha_seg_beta_pred"
        x, skips = one_hot, {}
        for level, multiple in enumerate([1, 2, 4, 8, 16, 16, 16], 1):
            x = skips[level] = pair(f"{unet}.conv_block_{level}", x, multiple * BASE, 5 if level < 3 else 3, 2).relu()
        for level, multiple in zip(range(7, 0, -1), [16, 16, 16, 12, 8, 3, 3], strict=True):
            x = x if level == 7 else torch.cat([x, skips[level]], 1)
            x = self.conv(f"{unet}.up_conv_{level}.conv_0", F.interpolate(x, scale_factor=2), multiple * BASE).relu()
        x = pair(f"{unet}.out_conv", x, 3 * BASE).relu()
        for name in ("sun.conv_net.base_res_layers.0", "sun.conv_net.base_res_layers.1", f"{head}.0", f"{head}.1"):
            x = x + self.conv(f"{name}.conv_2", self.conv(f"{name}.conv_1", x, 3 * BASE // 2).relu(), 3 * BASE).relu()
        parts = [PLANES * LAYERS, (LAYERS - 1) * CLASSES, PLANES]
        x = pair(f"{head}.3", self.batch_norm(f"{head}.2", x, True), sum(parts) // 2).relu()
        x = pair(f"{head}.5", self.batch_norm(f"{head}.4", x, True), sum(parts))

        association, hidden, alpha = x[0].split(parts)
        layers = torch.cat([one_hot, hidden.view(LAYERS - 1, CLASSES, SIDE, SIDE).softmax(1)])
        return layers, alpha.sigmoid()[:, None], association.view(PLANES, LAYERS, SIDE, SIDE).softmax(1)

    def style(self, photo):
        x = F.interpolate(photo, (256, 256), mode="bilinear")
        for level, multiple in enumerate([1, 2, 4, 8, 8, 8], 1):
            x = self.conv(f"encoder.layer{level}.0", x, multiple * NGF, stride=2, spectral=True, bias=False)
            x = F.leaky_relu(F.instance_norm(x), 0.2)
        self.linear("encoder.fc_var", x.flatten(1), 256)
        return self.linear("encoder.fc_mu", x.flatten(1), 256)

    def translate(self, layers, z):
        def spade(name, x):
            maps = F.interpolate(layers.flatten(0, 1)[None], x.shape[2:])
            hidden = self.conv(f"{name}.mlp_shared.0", maps, min(x.shape[1], 128)).relu()
            gamma, beta = (self.conv(f"{name}.mlp_{part}", hidden, x.shape[1]) for part in ("gamma", "beta"))
            return self.batch_norm(f"{name}.param_free_norm", x, False) * (1 + gamma) + beta

        x = self.linear("spade_ltn.fc", z, 16 * NGF * (SIDE // 32) ** 2).view(1, -1, SIDE // 32, SIDE // 32)
        blocks = {"head_0": 16, "G_middle_0": 16, "G_middle_1": 16, "up_0": 8, "up_1": 4, "up_2": 2, "up_3": 1}
        for block, multiple in blocks.items():
            name, width = f"spade_ltn.{block}", multiple * NGF
            x = x if block in ("head_0", "G_middle_1") else F.interpolate(x, scale_factor=2)
            h = self.conv(f"{name}.conv_0", spade(f"{name}.norm_0", x).relu(), width, spectral=True)
            h = self.conv(f"{name}.conv_1", spade(f"{name}.norm_1", h).relu(), width, spectral=True)
            if width != x.shape[1]:
                x = self.conv(f"{name}.conv_s", spade(f"{name}.norm_s", x), width, 1, spectral=True, bias=False)
            x = x + h
        x = self.conv("spade_ltn.conv_img", F.leaky_relu(x, 0.2), LAYERS * FEATURES)
        return x.view(LAYERS, FEATURES, SIDE, SIDE)

    def decode(self, x):
        def unit(name, x, width):
            return F.leaky_relu(self.conv(f"adn.{name}.conv_1.0", x, width, spectral=True), 0.2)

        def scaled(x, factor):
            return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=True)

        skips = [unit("layer_0", x, 16)]
        for level, width in enumerate([32, 32, 64, 64], 1):
            skips.append(scaled(unit(f"layer_{level}", skips[-1], width), 0.5))
        x = skips.pop()
        for level, width in zip([4, 3, 2, 1], [64, 32, 32, 16], strict=True):
            x = torch.cat([unit(f"decoder_{level}", scaled(x, 2), width), skips.pop()], 1)
        return self.conv("adn.output_conv.conv_1.0", x, 3).tanh()

    def render(self, labels, photo, pose):
        """A map (H, W) and a uint8 photo (3, H, W), of any sizes, to the photo in [0, 1] and the classes' chances."""
        labels = F.interpolate(labels[None, None].float(), (SIDE, SIDE))[0].long()
        photo = F.interpolate(photo[None].float(), (SIDE, SIDE), mode="bilinear").round() / 127.5 - 1
        layers, alpha, association = self.sun(F.one_hot(labels, CLASSES).permute(0, 3, 1, 2).float())
        features = self.translate(layers, self.style(photo))

        camera = torch.tensor([[SIDE / 2, 0, SIDE / 2], [0, SIDE / 2, SIDE / 2], [0, 0, 1]]).double()
        rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
        pixels = torch.stack([columns, rows, torch.ones_like(rows)], -1).double()
        total = None
        for plane in reversed(range(PLANES)):
            rho = torch.linspace(1 / 1.5, 1 / 20000, PLANES)[plane]
            motion = pose[:, :3] + rho * pose[:, 3:] @ torch.tensor([[0.0, 0, 1]])
            source = pixels @ (camera @ motion.double() @ camera.inverse()).inverse().T
            grid = (source[..., :2] / source[..., 2:] / ((SIDE - 1) / 2) - 1).float()[None]
            values = (association[plane, :, None] * torch.cat([features, layers], 1)).sum(0)
            values, opacity = (F.grid_sample(x[None], grid, align_corners=False) for x in (values, alpha[plane]))
            total = values if total is None else opacity * values + (1 - opacity) * total
        return (self.decode(total[:, :FEATURES])[0] + 1) / 2, total[0, FEATURES:]
