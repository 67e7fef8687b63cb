"""The networks, the losses and the shared passes of a GAN step."""

import copy
import math
from dataclasses import fields, replace

import pytest
import timm
import torch
import torchvision
from sklearn.metrics import accuracy_score, jaccard_score

from benchmarks.plain_gvs import plain_gradients
from common.errors import InputError
from common.world import World
from data.gvs.scenes import Sample
from models.gvs.architecture import Architecture
from models.gvs.discriminator import Discriminator, adversarial_loss
from models.gvs.generator import Generated, StyleEncoder
from models.gvs.layers import SpectralConv, one_hot, power_step
from models.gvs.model import GVS
from models.gvs.renderer import MPI
from models.gvs.scores import confusion, label_scores
from pipelines.gvs.features import load_perceptual
from tests.gvs.one_step import gan_stepper
from train_gvs import PRESETS, Config, gan_losses, lr_factor, uplifting_losses, with_added_losses


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def setup(preset="spade-smoke", **changes):
    cfg = Config(**{**PRESETS[preset], "num_classes": 13, "global_batch": 3, "sun_steps": 0, **changes})
    model = GVS(Architecture(**{spec.name: getattr(cfg, spec.name) for spec in fields(Architecture)}))
    labels, photos = torch.randint(13, (2, 3, *model.arch.size)).byte(), torch.randint(256, (2, 3, 3, *model.arch.size))
    geometry = torch.full((3, 4), 0.5), 0.3 * torch.randn(3, 3), torch.ones(3), torch.rand(3, *model.arch.size)
    return (
        cfg,
        model,
        Discriminator(13, cfg.ndf, cfg.num_d, cfg.n_layers_d, cfg.norm_d),
        Sample(*labels, *geometry, *photos.byte()),
    )


def gradients_of_a_step(cfg, model, disc, pair, noise):
    """Through the script's own loop, as its optimisers see them."""
    gen = copy.deepcopy(model.generator)
    nets = {"gen": gen, "disc": (disc := copy.deepcopy(disc))}
    optimizers, found = {name: torch.optim.SGD(net.parameters()) for name, net in nets.items()}, {}
    for name, optimizer in optimizers.items():
        optimizer.register_step_pre_hook(
            lambda *_, name=name: found.update({name: [p.grad for p in nets[name].parameters()]})
        )
    gan_stepper(cfg, World(), copy.deepcopy(model), gen, disc, None, tuple(optimizers.values()), (*pair, noise))()
    return found


def test_the_papers_sizes():
    with torch.device("meta"):
        model = GVS(Architecture())
        nets = (
            model.sun,
            model.generator.encoder,
            model.generator.translator,
            model.generator.decoder,
            Discriminator(13),
        )
    millions = [sum(map(torch.numel, net.parameters())) / 1e6 for net in nets]
    assert [round(count, 2 if count < 1 else 1) for count in millions] == [31.2, 10.5, 109.6, 0.17, 8.3]
    assert all(
        getattr(Config, spec.name) == spec.default for spec in fields(Architecture) if spec.name != "num_classes"
    )


def test_shared_passes_give_the_gradients_of_separate_ones():
    (cfg, model, disc, pair), noise = setup(), torch.randn(3, 4)
    ours = gradients_of_a_step(cfg, model, disc, pair, noise)
    plain_gradients(model.sun.eval().requires_grad_(False), model.generator, disc, None, pair, noise, cfg)
    for name, net in (("gen", model.generator), ("disc", disc)):
        found, plain = (
            torch.cat([x.flatten() for x in parts]) for parts in (ours[name], [p.grad for p in net.parameters()])
        )
        assert (found - plain).norm() < 1e-4 * plain.norm()


@pytest.mark.parametrize(
    "changes",
    [
        {"z_dim": 7}, {"vae": False}, {"embedding_size": 5}, {"embedding_size": 5, "num_layers": 1}, {"num_layers": 4},
        {"num_upsampling_layers": "more"}, {"num_upsampling_layers": "most"}, {"spade_k_size": 1}, {"crop_size": 21},
        {"height": 37, "width": 9}, {"gan_mode": "ls"}, {"gan_mode": "original"}, {"num_d": 4, "n_layers_d": 1},
        {"norm_d": "none", "norm_e": "instance"}, {"sun_widths": (2, 3, 5, 7, 9)}, {"near_plane": 0.5, "num_planes": 2},
    ],
    ids=str,
)  # fmt: skip
@pytest.mark.ci
def test_every_architecture_flag_trains_all_its_weights(changes):
    cfg, model, disc, pair = setup(**changes)
    uplifting_losses(model.sun(pair.labels), pair, model.arch, cfg)["loss"].sum().backward()
    found = gradients_of_a_step(cfg, model, disc, pair, torch.randn(3, cfg.z_dim))
    for gradient in (*(parameter.grad for parameter in model.sun.parameters()), *found["gen"], *found["disc"]):
        assert gradient is not None and gradient.isfinite().all()


def test_the_rate_holds_for_half_a_stage_and_never_reaches_zero():
    rates = [lr_factor(Config(sun_steps=1000, steps=3000), step) for step in range(1001, 3001)]
    assert set(rates[:1000]) == {1} and rates[1499] == pytest.approx(0.5, abs=1e-3) and 0 < rates[-1] < 1e-3


@pytest.mark.parametrize("balance", [0, 0.6])
def test_a_perfect_prediction_costs_nothing_and_unknown_pixels_are_left_out(balance):
    cfg, model, _, pair = setup(num_layers=1, class_balance=balance)
    targets, depths = pair.labels.clone(), torch.full_like(pair.inverse_depth, 1 / 1.5 + 0.01)
    targets[:, :3], depths[:, 5:] = 255, torch.nan
    pair, ones = pair._replace(target_labels=targets, inverse_depth=depths, t=0 * pair.t), torch.ones(3, 4, 12, 16)
    perfect = MPI(one_hot(pair.labels, 13)[:, None], ones, ones[:, :, None])
    losses = uplifting_losses(perfect, pair, model.arch, cfg)
    assert losses["semantics"].abs().max() < 2e-4 and losses["disparity"].tolist() == pytest.approx(
        [2.56] * 3, rel=1e-4
    )
    guessing = uplifting_losses(perfect._replace(layers=0 * perfect.layers + 1 / 13), pair, model.arch, cfg)
    assert guessing["semantics"].tolist() == pytest.approx([math.log(13)] * 3, abs=2e-3)


def test_the_gans_losses_by_hand():
    def both(fake, real):
        return torch.tensor([fake, real]).view(2, 1, 1, 1).expand(-1, 2, 3, 3)

    styles = torch.tensor([[[1.0, -2], [0.5, 0]]])
    judged = [[both(1, 3), both(0, 0.5), both(-0.5, 2)], [both(0, 1), both(0, 0), both(-3, 0.25)]]
    fake, cfg = Generated(torch.zeros(1, 3, 2, 2), styles, {}), Config(lambda_l1=2, lambda_gan=0.3)
    losses = gan_losses(fake, judged, torch.tensor([0.3]), cfg)
    losses = with_added_losses(losses, fake, fake.photos + 0.25, torch.zeros(1, 2, 2), 2, cfg)
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(styles[:, 0], (styles[:, 1] / 2).exp()), normal(0, 1)).sum()
    assert float(losses["d_loss"]) == (0.5 + 0.75) / 2 and float(losses["kl"]) == pytest.approx(kl)
    assert float(losses["loss"]) == pytest.approx(0.3 * 3.5 / 2 + 10 * 3.5 / 2 + 2 * 0.25 + 0.001 * kl + 10 * 0.3)
    scores = torch.full((1, 1, 1, 1), 0.25)
    assert [float(adversarial_loss(scores, real, "ls")) for real in (False, True)] == [0.0625, 0.5625]
    assert float(adversarial_loss(scores, True, "original")) == pytest.approx(-scores.sigmoid().log().item())


def test_spectral_norm_is_torchs():
    ours, x = SpectralConv(4, 6), torch.randn(2, 4, 5, 5)
    theirs = torch.nn.Conv2d(4, 6, 3, padding=1)
    theirs.load_state_dict(ours.state_dict(), strict=False)
    torch.nn.utils.parametrizations.spectral_norm(theirs, n_power_iterations=500)
    for _ in range(500):
        power_step(ours)
    outputs = ours(x), theirs(x)
    torch.testing.assert_close(*outputs)
    weights = ours.weight, theirs.parametrizations.weight.original
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().mean(), w) for y, w in zip(outputs, weights, strict=True))
    )


def test_the_style_sees_contrast():
    encoder, photos = StyleEncoder(replace(Architecture(), ngf=4, crop_size=64)), 2 * torch.rand(1, 3, 64, 64) - 1
    style, paler = encoder(photos)[:, 0], encoder(photos / 2)[:, 0]
    assert (style - paler).norm() > 0.1 * style.norm()


def test_label_scores_are_scikit_learns():
    true, predicted = torch.randint(5, (2, 1000), dtype=torch.uint8)
    true[:100], predicted[50:150] = 255, 255
    theirs = jaccard_score(true[100:], predicted[100:], labels=range(5), average="macro")
    expected = {"miou": theirs, "accuracy": accuracy_score(true[100:], predicted[100:])}
    assert label_scores(confusion(predicted, true, 7)) == pytest.approx(expected)


@pytest.mark.slow
def test_a_vgg_file_gives_the_papers_taps_on_normalised_photos(tmp_path):
    vgg = torchvision.models.vgg19()
    torch.save(vgg.state_dict(), tmp_path / "vgg19.pth")
    photos, normalise = (
        torch.rand(2, 3, 32, 32),
        torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    )
    taps = {2: 1 / 32, 7: 1 / 16, 12: 1 / 8, 21: 1 / 4, 30: 1}
    expected = sum(
        weight * vgg.features[:end](normalise(photos)).diff(dim=0).abs().mean() for end, weight in taps.items()
    )
    perceptual = load_perceptual("vgg19.tv_in1k", tmp_path / "vgg19.pth", "")
    torch.testing.assert_close(perceptual(*(2 * photos - 1).chunk(2))[0], expected)


def test_a_perceptual_network_is_never_random(tmp_path):
    weights = timm.create_model("resnet10t").state_dict()
    torch.save(weights, tmp_path / "whole.pt")
    assert not any(layer.training for layer in load_perceptual("resnet10t", tmp_path / "whole.pt", "").modules())
    torch.save({name: value for name, value in weights.items() if "layer2" not in name}, tmp_path / "part.pt")
    for name, file in (("resnet10t", tmp_path / "part.pt"), ("resnet18", tmp_path / "whole.pt"), ("no_such_net", None)):
        with pytest.raises(InputError, match="the remedy"):
            load_perceptual(name, file, "the remedy")
