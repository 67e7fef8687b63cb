"""The U-Net and its files, against diffusers and against the original's layout."""

import json
import shutil

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import load_file

from common.errors import InputError
from common.world import World
from models.ddpm.diffusion import Process
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, UNet
from pipelines.ddpm.drawing import Drawing, drawing_of
from pipelines.ddpm.export import write_export, write_pipeline
from pipelines.ddpm.model import DDPM, load_model
from pipelines.ddpm.options import ExportConfig, SamplerOptions
from tests.ddpm.helpers import TINY, inputs, random_model, randomise
from tests.ddpm.original_unet import OriginalUNet

CPU = torch.device("cpu")


def assert_same_output(ours, theirs):
    assert theirs.std() > 0.1 and (ours - theirs).abs().max() < 2e-5


def pipeline_error(model, folder, steps, variance):
    """Between our images and the exported pipeline's, in [0, 1], from the same generator."""
    pipeline, shape = DDPMPipeline.from_pretrained(folder), (2, *model.arch.image_shape)
    pipeline.set_progress_bar_config(disable=True)
    theirs = pipeline(2, torch.Generator().manual_seed(3), num_inference_steps=steps, output_type="np").images
    rng = torch.Generator().manual_seed(3)
    sampler = Sampler(model.network(CPU), model.process, "ancestral", steps, variance=variance)
    ours = sampler.denoise(torch.randn(shape, generator=rng), lambda: torch.randn(shape, generator=rng))
    assert theirs.std() > 0.05
    return ((ours / 2 + 0.5).permute(0, 2, 3, 1) - torch.from_numpy(theirs)).abs().max().item()


def test_a_new_network_starts_at_zero_with_xavier_weights():
    net = UNet(Architecture(**TINY | {"widths": (32, 64)}))
    assert net(*inputs(net.arch)).abs().max() < 1e-4
    assert net.middle[0].attention.qkv.weight.std().item() == pytest.approx((2 / (64 + 64)) ** 0.5, rel=0.03)
    assert net.middle[0].conv1.weight.std().item() == pytest.approx((2 / (9 * 128)) ** 0.5, rel=0.03)


@pytest.mark.parametrize("changes", [{}, {"channels": 1, "blocks": 1, "widths": (8,), "attention_levels": (0,)}])
def test_export_is_the_same_function_and_imports_back(tmp_path, changes):
    model = random_model(Process(250, prediction="v"), **changes)
    write_pipeline(tmp_path, model, "small")
    theirs, report = UNet2DModel.from_pretrained(tmp_path / "unet", output_loading_info=True)
    assert not any(report.values())
    assert_same_output(model.network(CPU)(*inputs(model.arch)), theirs(*inputs(model.arch)).sample)
    back = load_model(tmp_path)
    assert back.arch == model.arch and back.process.prediction == "v"
    torch.testing.assert_close(
        (back.weights, back.process.alpha_bar()), (model.weights, model.process.alpha_bar()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("schedule", "prediction", "steps", "variance"),
    [
        ("linear", "noise", 50, "small"),
        ("linear", "v", 50, "small"),
        ("cosine", "noise", 50, "small"),
        ("cosine", "v", 50, "small"),
        pytest.param("linear", "noise", 1000, "large", marks=pytest.mark.slow),
    ],
)
def test_the_exported_pipeline_draws_our_images(tmp_path, schedule, prediction, steps, variance):
    model = random_model(Process(schedule=schedule, prediction=prediction), widths=(8, 8), blocks=1)
    model.weights["head.2.weight"] *= 0.2  # at full scale a random network is chaotic, and blows up any rounding
    write_pipeline(tmp_path, model, variance)
    assert pipeline_error(model, tmp_path, steps, variance) < 1e-3


def test_a_conditional_export_runs_in_the_pipeline_and_loses_nothing(tmp_path):
    model = random_model(classes=("cat", "dog"))
    write_pipeline(tmp_path, model, "small")
    net, batch, labels = model.network(CPU), inputs(model.arch), torch.tensor([0, 1, 2])
    assert_same_output(net(*batch), DDPMPipeline.from_pretrained(tmp_path).unet(*batch).sample)
    assert_same_output(
        net(*batch, labels), UNet2DModel.from_pretrained(tmp_path / "unet_with_labels")(*batch, labels).sample
    )
    assert load_model(tmp_path).arch.classes == ("cat", "dog")
    with pytest.raises(InputError, match="model with labels"):
        write_pipeline(tmp_path, random_model(), "small")


@pytest.fixture
def their_folder(tmp_path):
    """With diffusers' own defaults: several heads, cosines first, other padding."""
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    net = randomise(UNet2DModel(8, block_out_channels=(16, 24), layers_per_block=1, norm_num_groups=4, **blocks))
    DDPMPipeline(net, DDPMScheduler(500, 1e-3, 0.03)).save_pretrained(tmp_path)
    return tmp_path, net


@pytest.mark.parametrize("old", [False, True], ids=["current", "flat folder with old names in a pickle"])
def test_import_from_diffusers(their_folder, old):
    folder, theirs = their_folder
    if old:
        text = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}
        tensors = load_file(folder / "unet/diffusion_pytorch_model.safetensors")
        for new, former in text.items():
            tensors = {key.replace(new, former): value for key, value in tensors.items()}
        torch.save(tensors, folder / "diffusion_pytorch_model.bin")
        for file in ("unet/config.json", "scheduler/scheduler_config.json"):
            shutil.move(folder / file, folder)
    model = load_model(folder)
    assert_same_output(model.network(CPU)(*inputs(model.arch)), theirs(*inputs(model.arch)).sample)
    assert (model.process.alpha_bar() - DDPMScheduler(500, 1e-3, 0.03).alphas_cumprod).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("file", "key", "value", "words"),
    [
        ("unet/config.json", "act_fn", "mish", "act_fn"),
        ("unet/config.json", "out_channels", 6, "out_channels"),
        ("scheduler/scheduler_config.json", "variance_type", "learned_range", "variance_type"),
        ("unet/config.json", "attention_head_dim", 5, "attention_head_dim"),
        ("unet/config.json", "down_block_types", ["SkipDownBlock2D"] * 2, "down_block_types"),
        ("unet/config.json", "block_out_channels", [10**6, 10**6], "shape"),
        ("unet/config.json", "layers_per_block", 2, "lack"),
        ("unet/config.json", "block_out_channels", None, "as a DDPM"),
        ("scheduler/scheduler_config.json", "prediction_type", "sample", "prediction_type"),
        ("scheduler/scheduler_config.json", "beta_schedule", "sigmoid", "beta_schedule"),
        ("scheduler/scheduler_config.json", "num_train_timesteps", 10**12, "num_train_timesteps"),
    ],
)
def test_what_we_cannot_represent_is_refused(their_folder, file, key, value, words):
    path = their_folder[0] / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(InputError, match=words):
        load_model(their_folder[0])


@pytest.mark.parametrize("wrap", [dict, lambda state: {"epoch": 3, "model": state, "min_val_loss": 0.1}])
def test_import_from_the_original(tmp_path, wrap):
    original, batch = OriginalUNet(), inputs(Architecture(**TINY))
    expected = original(*batch)
    torch.save(wrap(original.state), path := tmp_path / "epoch=3-val_loss=0.1000.pth")
    assert_same_output(load_model(path, image_size=8).network(CPU)(*batch), expected)
    with pytest.raises(InputError, match="--image-size"):
        load_model(path)


@pytest.mark.parametrize("name", ["runs/typo", "a/b/c", "model.pt", "tests/typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    with pytest.raises(InputError, match="does not exist"):
        load_model(name)


@pytest.fixture(scope="module")
def published():
    try:
        return load_model("google/ddpm-cifar10-32")
    except InputError as error:
        if "the hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.quality("ddpm")
@pytest.mark.xdist_group("hub")
def test_the_published_model_is_the_papers_network_and_the_same_function(published):
    assert published.arch == Architecture(dropout=0.0)
    theirs, batch = UNet2DModel.from_pretrained("google/ddpm-cifar10-32"), inputs(published.arch)
    assert_same_output(published.network(CPU)(*batch), theirs(*batch).sample)


@pytest.mark.quality("ddpm")
@pytest.mark.xdist_group("hub")
def test_the_published_model_draws_what_looks_like_cifar(published, outside_data):
    """To an ImageNet network, its samples are far nearer to real images than a fitted Gaussian's are."""
    from data.image_sets.dataset import DataSpec
    from models.ddpm.scores import fit_gaussian, kernel_distance
    from pipelines.ddpm.features import load_feature_net

    real = DataSpec(outside_data("cifar10")).load(32)
    net = load_feature_net("resnet18.a1_in1k", None, real, World())
    sampler = Sampler(published.network(CPU), published.process, steps=12)
    sources = (
        Drawing(sampler, published.arch.image_shape, World())(range(16)),
        fit_gaussian(real.train[range(2000)])(range(16)),
    )
    reference = net(real.held_out[range(100)])
    model, gaussian = (kernel_distance(net(images), reference) for images in sources)
    assert model < gaussian / 4


@pytest.mark.parametrize("safe", [True, False])
def test_a_folder_with_only_half_precision_weights_loads_and_one_with_none_says_so(their_folder, safe):
    folder, theirs = their_folder
    (folder / "unet/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(InputError, match="has no diffusion_pytorch_model"):
        load_model(folder)
    theirs.half().save_pretrained(folder / "unet", variant="fp16", safe_serialization=safe)
    model = load_model(folder)
    assert_same_output(model.network(CPU)(*inputs(model.arch)), theirs.float()(*inputs(model.arch)).sample)


@pytest.mark.parametrize(("clip", "variance"), [(False, "fixed_small_log"), (True, "fixed_large")])
def test_a_folders_clipping_and_variance_are_obeyed_and_exported_again(their_folder, clip, variance):
    folder, theirs = their_folder
    with torch.no_grad():
        theirs.conv_out.weight *= 0.2  # at full scale a random network is chaotic
    scheduler = DDPMScheduler(30, 0.01, 0.1, clip_sample=clip, variance_type=variance)
    DDPMPipeline(theirs, scheduler).save_pretrained(folder)
    model = load_model(folder)

    expected = inputs(model.arch)[0]
    rng = torch.Generator().manual_seed(0)
    for t in scheduler.timesteps:
        expected = scheduler.step(theirs(expected, t).sample.detach(), t, expected, rng).prev_sample
    rng.manual_seed(0)
    sampler = drawing_of(model, SamplerOptions(sampler="ancestral"), World()).sampler
    ours = sampler.denoise(inputs(model.arch)[0], lambda: torch.randn(expected.shape, generator=rng))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-3)
    assert drawing_of(model, SamplerOptions(), World()).sampler.variance == "small"  # dpm++ takes no other

    write_export(ExportConfig(checkpoint=str(folder), output=folder / "again"), World(), DDPM)
    assert load_model(folder / "again").process == model.process
