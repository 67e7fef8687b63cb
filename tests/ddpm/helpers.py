import torch

from models.ddpm.diffusion import Process
from models.ddpm.unet import Architecture, UNet
from pipelines.ddpm.model import Model

TINY = {"image_size": 8, "widths": (8, 16, 16), "blocks": 2, "attention_levels": (1,), "groups": 2}


def randomise(net, seed=0):
    """A fresh network's branches are all about zero, so it would agree with anything."""
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in net.parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
            parameter.add_(torch.randn(parameter.shape, generator=rng) * spread)
    return net.eval()


def random_model(process=None, **changes):
    torch.manual_seed(0)
    net = randomise(UNet(Architecture(**TINY | changes)))
    return Model(net.state_dict(), net.arch, process or Process(), "random")


def inputs(arch):
    return torch.randn(3, *arch.image_shape, generator=torch.Generator().manual_seed(1)), torch.tensor([0, 437, 999])
