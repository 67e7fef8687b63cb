"""examples/train_gpt.py, and --shard across numbers of ranks. The conformance suite has its guarantees."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from examples.train_gpt import GPT as Network
from examples.train_gpt import Config
from tests.conformance.scripts import COMBINER, DDPM, GPT
from tests.jobs import NCCL_RULES, load_last, metrics
from tests.smoke import Smoke


@pytest.fixture
def script():
    return GPT


def test_it_has_gpt_2s_size_and_cannot_see_ahead():
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Network(Config(vocab_size=50_257)).parameters())
    assert count == 124_439_808 - 12 * 9 * 768  # less the biases of its linear layers
    net = Network(Config(vocab_size=9, context=6, width=8, layers=2, heads=2))
    first, second = net(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 0, 0, 0]]))
    assert torch.allclose(first[:3], second[:3], atol=1e-6) and not torch.allclose(first[3], second[3], atol=1e-3)


@pytest.mark.ci
def test_a_sharded_run_goes_on_with_any_ranks_and_serves_every_command(smoke, jobs, unbroken):
    smoke.start("--shard", ranks=3).succeeds()
    for kept, ranks, flags in ((10, 2, ["--shard", "--recompute"]), (15, 2, [])):
        for path in smoke.run.glob("checkpoints/*.pt"):
            if path.name != f"step_{kept:08d}.pt":
                path.unlink()
        smoke.start(*flags, ranks=ranks, env=NCCL_RULES).succeeds()
    ours, plain = (load_last(run)["state"] for run in (smoke.run, unbroken(1)))
    torch.testing.assert_close(
        (ours["net"], ours["optimizer"]["state"]), (plain["net"], plain["optimizer"]["state"]), rtol=1e-3, atol=1e-5
    )
    assert metrics(smoke.run)[-1]["val_loss"] == pytest.approx(metrics(unbroken(1))[-1]["val_loss"], rel=1e-5)
    assert jobs.start(GPT.path, "sample", "--checkpoint", smoke.run, "--prompt", "née").succeeds().output[:3] == "née"


@pytest.mark.ci
def test_it_learns_a_token_file_to_its_entropy_and_refuses_other_tokens(smoke, jobs):
    def write(seed):
        """Each token is the one before plus 1 or 2: one bit."""
        (np.random.default_rng(seed).integers(1, 3, 20_000).cumsum() % 7).astype("<u2").tofile(jobs.folder / "a.bin")

    write(0)
    smoke.start(
        "--data-dir", "a.bin", "--steps", 300, "--lr", 0.01, "--save-every", 300, "--eval-every", 300
    ).succeeds()
    jobs.start(GPT.path, "evaluate", "--checkpoint", smoke.run).succeeds()
    scores = json.loads((smoke.run / "eval.json").read_text())
    assert scores["tokens"] == 1000 and scores["scores"]["loss"] == pytest.approx(math.log(2), rel=0.06)
    drawn = jobs.start(GPT.path, "sample", "--checkpoint", smoke.run, "--temperature", 0.3).succeeds().output.split()
    assert set(np.diff(list(map(int, drawn))) % 7) == {1, 2}
    write(1)
    smoke.start("--data-dir", "a.bin", "--steps", 301, "--lr", 0.01).fails(2, "the data that it began with")


@pytest.mark.ci
def test_sharded_averages_and_snapshots_are_one_ranks(jobs):
    smoke = Smoke(replace(DDPM, shard=True), jobs)
    flags = ("--snapshot-every", 2, "--lr-decay", "constant", "--warmup-steps", 1)  # no rate depends on --steps
    smoke.start(*flags, "--steps", 4).succeeds()
    plain = shutil.move(smoke.run, jobs.folder / "plain")
    smoke.start(*flags, "--steps", 3, ranks=3).succeeds()
    smoke.start(*flags, "--steps", 4, ranks=2).succeeds()
    found = [
        (load_last(run)["state"]["ema"], torch.load(run / "snapshots/step_00000004.pt", weights_only=True)["averages"])
        for run in (smoke.run, plain)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=1e-3)


@pytest.mark.ci
def test_a_script_that_cannot_be_sharded_says_so(jobs):
    Smoke(replace(COMBINER, shard=True), jobs).start(ranks=2).fails(2, "--shard")
