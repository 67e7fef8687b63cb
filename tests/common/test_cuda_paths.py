"""What only a GPU runs, as far as a CPU can show it."""

import os
import signal

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from common import launch
from common.config import Options, RunConfig
from common.errors import InputError
from common.runtime.devices import requested_gpus
from common.world import World
from models.ddpm.unet import Architecture, UNet, best_layout
from models.gvs.discriminator import Discriminator
from models.gvs.perceptual import Perceptual
from pipelines.ddpm.features import FeatureNet
from pipelines.inr.options import DecodeConfig
from tests.conformance.scripts import DDPM, GVS, TEMPLATE
from tests.in_process import run_here
from tests.jobs import assert_identical, metrics, saved_steps
from tests.smoke import SCHEDULE


class Calls(TorchDispatchMode):
    def __init__(self, *names):
        super().__init__()
        self.names = names
        self.arguments = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in self.names:
            self.arguments.append(args)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("network", ["discriminator", "perceptual"])
def test_off_the_cpu_no_padded_pooling_gets_channels_last(network):
    """pytorch/pytorch#188344. The meta device stands for a GPU."""
    with torch.device("meta"), Calls("avg_pool2d_backward") as calls:
        photos = torch.empty(2, 3, 96, 96).contiguous(memory_format=torch.channels_last).requires_grad_()
        if network == "discriminator":
            net = Discriminator(4, 4).to(memory_format=torch.channels_last)
            net(torch.zeros(2, 96, 96, dtype=torch.long), photos)[-1][-1].sum().backward()
        else:
            taps = timm.create_model("inception_v3", features_only=True)
            Perceptual(taps, taps.pretrained_cfg).features(photos)[-1].sum().backward()
    padded = [x for _, x, _, _, padding, *_ in calls.arguments if any(padding)]
    assert padded and all(x.is_contiguous() for x in padded)


@pytest.mark.parametrize("channels", [1, 3])
def test_in_cudas_layout_no_group_norm_needs_a_copy(channels):
    arch = Architecture(8, channels, (8, 16), 1, (1,), 2, dropout=0)
    x = torch.randn(2, channels, 8, 8)
    net = UNet(arch)
    inputs = []
    for layer in net.modules():
        if isinstance(layer, torch.nn.GroupNorm):
            layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].is_contiguous()))

    on_cuda = net.to(memory_format=best_layout(torch.device("cuda")))(x, torch.arange(2))
    assert inputs and all(inputs)
    inputs.clear()
    compiled = net.to(memory_format=best_layout(torch.device("cuda"), is_compiled=True))(x, torch.arange(2))
    assert not any(inputs)
    torch.testing.assert_close(on_cuda, compiled, rtol=1e-3, atol=1e-8)


def test_features_for_scores_use_neither_tf32_nor_autocast(monkeypatch, request):
    seen = []

    def extract(images):
        seen.append((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
        return F.linear(images.flatten(1).float(), torch.full((1, 1), 1 + 2**-20))

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # torch's newer switch
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    with torch.autocast("cpu", torch.bfloat16):
        features = FeatureNet("a", extract, torch.device("cpu"), "a")(torch.ones(1, 1, 1, 1, dtype=torch.uint8))
    assert seen == [("ieee", "ieee")] and features.item() == 1 + 2**-20
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("cfg", "ranks"),
    [
        (RunConfig(global_batch=4), 4),
        (RunConfig(global_batch=1), 1),
        (RunConfig(global_batch=128), 8),
        (RunConfig(global_batch=4, batch_per_rank=2), 8),
        (RunConfig(global_batch=4, procs=6), 6),
        (Options(), 8),
        (DecodeConfig(), 1),
    ],
)
def test_eight_gpus_get_as_many_ranks_as_the_batch_feeds(monkeypatch, capsys, cfg, ranks):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(launch, "why_unusable", lambda _gpus: None)
    monkeypatch.setattr(launch, "spawn", lambda _, procs, fork: started.append(procs))
    monkeypatch.setattr(launch, "_run_rank", lambda *_: started.append(1))
    launch.launch(print, cfg)
    assert started == [ranks]
    assert (f"using {ranks} of 8 GPUs" in capsys.readouterr().out) == (ranks in (1, 4) and cfg.uses_gpu())


def test_mps_is_taken_where_torch_has_it(monkeypatch):
    with pytest.raises(InputError, match="no Metal"):
        requested_gpus("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(launch, "configure_torch", lambda *_: None)
    seat = launch.Seat("host", [0])
    world = launch._join(Options(device="mps"), requested_gpus("mps"), launch.Placement(), None, [seat])
    assert (world.device.type, world.precision) == ("mps", "fp32")


@pytest.mark.parametrize("script", [TEMPLATE, DDPM, GVS], ids=str)
def test_cuda_graphs_are_asked_for_and_told_where_each_step_begins(script, tmp_path, monkeypatch):
    events = []

    def compile(net, mode):
        assert mode == "reduce-overhead"
        net.register_forward_pre_hook(lambda *_: events.append("forward") if torch.is_grad_enabled() else None)
        return net

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: events.append("step"))
    flags = ("--steps", 2, "--micro-batch", 6, "--compile", "--compile-mode", "reduce-overhead", "--run-dir", tmp_path)
    run_here(script.path, World(), "--config", script.preset, *SCHEDULE.split(), *flags)
    assert events == ["step", "forward", "forward"] * 2
    with pytest.raises(InputError, match="needs --compile"):
        RunConfig(compile_mode="reduce-overhead")


AOT_EAGER = """
import functools, runpy, sys, torch
torch.compile = functools.partial(torch.compile, backend="aot_eager")
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.ci
@pytest.mark.parametrize("script", [GVS], ids=str)
def test_a_compiled_gan_takes_an_uneven_last_micro_batch(script, smoke, unbroken):
    flags = ("--sun-steps", 0, "--steps", 2, "--micro-batch", 5)
    (smoke.jobs.folder / "aot.py").write_text(AOT_EAGER)
    smoke.jobs.start("aot.py", *smoke.command(*flags, "--compile")).succeeds(900)
    losses = [[line["loss"] for line in metrics(run)] for run in (smoke.run, unbroken(1, *flags))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.ci
def test_ranks_that_run_ahead_stop_together_one_step_later(smoke, unbroken):
    job = smoke.start(ranks=3, fault="lag:7")
    os.kill(smoke.paused(3)[1], signal.SIGTERM)
    smoke.go()
    assert job.wait() == 128 + signal.SIGTERM and saved_steps(smoke.run) == [5, 8]
    smoke.start(ranks=3, fault="lag:0").succeeds()
    assert_identical(smoke.run, unbroken(3))


BUCKETS = """
import torch
from common.config import Options
from common.launch import launch
from common.world import data_parallel

def check(cfg, world):
    for example in (None, (torch.ones(2, 3),)):
        net = torch.nn.Linear(3, 3)
        model = data_parallel(net, world, example)
        model(torch.ones(2, 3)).sum().backward()
        assert net.weight.grad.untyped_storage().data_ptr() == net.bias.grad.untyped_storage().data_ptr()

launch(check, Options(procs=2, device="cpu"))
"""


def test_gradients_lie_in_ddps_buckets(jobs):
    (jobs.folder / "buckets.py").write_text(BUCKETS)
    jobs.start("buckets.py").succeeds()
