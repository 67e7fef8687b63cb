"""What a CPU can show about the GPU path. Each check runs the script's own `train`, not a copy of its step."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.logger import Logger
from common.world import World
from tests.conformance.rules import rule
from tests.in_process import meta_step, run_here
from tests.jobs import load_last, metrics, starts
from tests.smoke import SCHEDULE

pytestmark = [rule("gpu"), pytest.mark.each_script("ci")]
HEAVY_OPERATIONS = {"convolution", "addmm", "mm", "bmm"}


@pytest.fixture
def train(script, tmp_path):
    def run(world, *flags):
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        run_here(script.path, world, "--config", script.preset, *SCHEDULE.split(), "--run-dir", folder, *flags)
        return folder

    return run


def stages(script):
    """For each stage, flags that put it first."""
    return [[], script.later_stage.split()] if script.later_stage else [[]]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not torch.is_inference_mode_enabled():  # the codecs' exact decoders, which no precision may touch
            self.seen.append((function.overloadpacket.__name__, getattr(result, "dtype", None)))
        return result


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")  # the optimiser's step is left out here
def test_a_step_runs_on_the_meta_device(script, tmp_path):
    split = () if script.is_copy else ("--micro-batch", 5)  # a user's loss may need the whole batch
    for stage in stages(script):
        flags = ("--config", script.preset, *SCHEDULE.split(), "--run-dir", tmp_path, *split, *stage)
        step = meta_step(script.path, *flags)
        gradients = [gradient for gradient in step.gradients if gradient is not None]
        assert step.loss.is_meta and step.operations > 0
        assert gradients and all(gradient.is_meta for gradient in gradients)
        assert script.is_copy or len(gradients) == len(step.gradients)  # ours have no unused parameters


def test_a_whole_step_never_reads_a_value_back(script, train, monkeypatch):
    """Covers what the meta device cannot: the optimiser, clipping, the average, logging and the stop flag."""
    marks, add = {}, Logger.add

    def marking_add(self, step, **values):
        add(self, step, **values)
        marks[step] = len(operations.seen)

    monkeypatch.setattr(Logger, "add", marking_add)
    for stage in stages(script):
        with Operations() as operations:
            # A worker loads, as on a GPU: what a Dataset reads back is on the CPU anyway.
            train(World(), "--steps", 4, "--log-every", 100, "--workers", 1, *stage)
        names = [name for name, _ in operations.seen]
        assert len(names[marks[2] : marks[3]]) > 10
        assert not {"_local_scalar_dense", "nonzero", "equal"} & set(names[marks[2] : marks[3]]), "it reads a value"
        assert "_local_scalar_dense" in names[marks[3] :]  # the last step does log, so the probe works


def test_bf16_runs_the_networks_in_bf16_and_follows_fp32(script, train, unbroken, monkeypatch):
    recording = Logger.recording  # a script may fit a baseline before its loop, in any precision
    monkeypatch.setattr(Logger, "recording", lambda self, done: operations.seen.clear() or recording(self, done))
    with Operations() as operations:
        run = train(World(precision="bf16"))
    if script.is_copy:
        assert torch.bfloat16 in {dtype for name, dtype in operations.seen if name in HEAVY_OPERATIONS}
    else:
        assert {dtype for name, dtype in operations.seen if name == script.heavy_operation} == {torch.bfloat16}
    losses = [[line["loss"] for line in metrics(folder)] for folder in (run, unbroken(1))]
    assert losses[0] != losses[1], "bf16 changes nothing"
    steps = 1 if script.is_copy else 20  # a user's network may be chaotic enough to part from fp32 within a few
    assert losses[0][:steps] == pytest.approx(losses[1][:steps], rel=0.02), "the loss in bf16 is not fp32's"
    tensors = [
        value for state in load_last(run)["state"].values() for value in state.values() if torch.is_tensor(value)
    ]
    assert torch.bfloat16 not in {tensor.dtype for tensor in tensors}


def test_compile_makes_one_graph_per_network_and_uses_it(train, unbroken, monkeypatch):
    graphs, calls, networks, compile = [], [], [], torch.compile

    def eager(graph, _inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", lambda net: networks.append(net) or compile(net, backend=eager))
    run = train(World(), "--compile")
    assert not torch._dynamo.utils.counters["graph_break"], "the compiled graph has breaks"
    assert 0 < len(set(networks)) <= len(graphs) <= len(networks)  # a network compiled again may reuse its graph
    assert len(calls) >= 20 and min(map(calls.count, graphs)) >= 10  # a stage's steps
    assert metrics(run) == metrics(unbroken(1))


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-to-".join)
def test_a_run_moves_between_gpu_and_cpu(smoke, devices):
    for device, steps in zip(devices, (10, 20), strict=True):
        smoke.start("--device", device, "--steps", steps, env={"CUDA_VISIBLE_DEVICES": "0"}).succeeds()
    assert [start["step"] for start in starts(smoke.run)] == [0, 10]
