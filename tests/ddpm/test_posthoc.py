"""Post-hoc EMA and autoguidance."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from scipy.integrate import quad
from scipy.optimize import brentq
from torch.nn.utils import parameters_to_vector

from common.checkpoint_file import SavedCheckpoint, open_checkpoint
from common.errors import InputError
from common.world import World
from models.ddpm.diffusion import Process
from models.ddpm.posthoc import Profile, overlaps
from pipelines.ddpm import Pipeline
from pipelines.ddpm.averages import Snapshots, mixed_weights
from pipelines.ddpm.drawing import drawing_of
from pipelines.ddpm.model import guided_by, load_model
from pipelines.ddpm.options import SamplerOptions
from tests.ddpm.helpers import inputs, random_model
from tests.jobs import ROOT, assert_same_state, load_last, metrics

SCRIPT = ROOT / "train_ddpm.py"
CPU = torch.device("cpu")


def tracked(history, length):
    """The power average of the weights after steps 1, 2, ..., straight from its definition."""
    gamma = brentq(lambda g: (g + 1) / ((g + 2) ** 2 * (g + 3)) - length**2, 0, 1000)
    shares = (torch.linspace(0, 1, len(history) + 1, dtype=torch.float64) ** (gamma + 1)).diff()
    return shares @ torch.stack(history).double()


def flat(weights):
    return torch.cat([value.flatten() for value in weights.values()])


def test_the_papers_exponents():
    assert [Profile(1, length).gamma for length in (0.05, 0.1)] == pytest.approx([16.9722, 6.9372], abs=1e-4)


def test_overlaps_are_integrals():
    def density(profile, step):
        return (profile.gamma + 1) / profile.step * (step / profile.step) ** profile.gamma

    profiles = [Profile(30, 0.05), Profile(40, 0.2), Profile(40, 0.1)]
    expected = [
        [quad(lambda s, a=a, b=b: density(a, s) * density(b, s), 0, min(a.step, b.step))[0] for b in profiles]
        for a in profiles
    ]
    assert overlaps(profiles, profiles).tolist() == [pytest.approx(row) for row in expected]


def random_walk(folder, steps, every):
    torch.manual_seed(0)
    net = torch.nn.Linear(100, 1).requires_grad_(False)
    snapshots, history = Snapshots(net, every, folder, World()), []
    for step in range(1, steps + 1):
        for parameter in net.parameters():
            parameter += torch.randn_like(parameter)
        snapshots.update(step)
        history.append(parameters_to_vector(net.parameters()))
    state = {"net": net.state_dict(), "snapshots": snapshots.state_dict()}
    return SavedCheckpoint(folder / "checkpoints/best.pt", None, steps, {}, {}, state), history


@pytest.mark.parametrize("length", [0.05, 0.075, 0.15])
def test_a_random_walks_average_is_rebuilt(tmp_path, capsys, length):
    saved, history = random_walk(tmp_path, 1000, 32)  # the last step has no snapshot
    expected = tracked(history, length)
    assert (flat(mixed_weights(saved, length)) - expected).norm() < (history[-1] - expected).norm() / 100
    assert not capsys.readouterr().err


def test_too_few_snapshots_are_named(tmp_path, capsys):
    saved, _ = random_walk(tmp_path, 50, 100)
    mixed_weights(saved, 0.25)
    assert "the 0 snapshots before step 50 miss the profile" in capsys.readouterr().err


def test_a_version_1_snapshot_still_counts(tmp_path):
    """The fixture is step 8 of this walk."""
    saved, _ = random_walk(tmp_path, 10, 8)
    fresh = mixed_weights(saved, 0.2)
    shutil.copy(ROOT / "tests/fixtures/ddpm_snapshot_v1.pt", tmp_path / "snapshots/step_00000008.pt")
    torch.testing.assert_close(mixed_weights(saved, 0.2), fresh, rtol=0, atol=1e-4)

    torch.save({"format": "snapshot", "version": 2}, tmp_path / "snapshots/step_00000008.pt")
    with pytest.raises(InputError, match="upgrade Quintet"):
        mixed_weights(saved, 0.2)


@pytest.mark.slow
def test_a_real_runs_average_is_rebuilt_after_a_resume_on_two_ranks(jobs):
    flags = [SCRIPT, "--config", "smoke", "--lr-decay", "constant", "--snapshot-every", 4, "--keep-every", 1]
    flags += ["--eval-every", 100, "--run-dir", "run"]
    jobs.start(*flags, "--steps", 30).succeeds()
    jobs.start(*flags, "--steps", 62, "--procs", 2).succeeds()
    files = sorted(jobs.folder.glob("run/checkpoints/step_*.pt"))
    history = [flat(open_checkpoint(file).state["net"]) for file in files]
    for step in (41, 62):  # later snapshots must not count
        expected = tracked(history[:step], 0.075)
        rebuilt = flat(load_model(files[step - 1], ema_length=0.075).weights)
        assert (rebuilt - expected).norm() < (history[step - 1] - expected).norm() / 100

    jobs.start(SCRIPT, "export", "--checkpoint", files[-1], "--ema-length", 0.075, "--format", "safetensors").succeeds()
    exported = load_model(jobs.folder / "run/model.safetensors")
    assert_same_state(dict(exported.weights), dict(load_model(files[-1], ema_length=0.075).weights))
    assert str(jobs.folder) not in json.dumps(exported.training)


@pytest.mark.ci
def test_snapshots_and_a_frechet_distance_leave_training_alone_and_the_distance_chooses_the_best(jobs):
    flags = [SCRIPT, "--config", "smoke", "--eval-every", 4, "--lr", 0.05, "--dropout", 0.1]
    jobs.start(*flags, "--run-dir", "plain").succeeds()
    more = ["--snapshot-every", 5, "--frechet-samples", 16, "--best-by", "frechet", "--features", "random-cnn"]
    jobs.start(*flags, *more, "--run-dir", "watched").succeeds()
    plain, watched = jobs.folder / "plain", jobs.folder / "watched"
    assert_same_state(load_last(plain)["state"]["ema"], load_last(watched)["state"]["ema"])
    assert not (plain / "snapshots").exists() and not any("val_frechet" in line for line in metrics(plain))

    distance, step = min((line["val_frechet"], line["step"]) for line in metrics(watched) if "val_frechet" in line)
    best = torch.load(watched / "checkpoints/best.pt")
    assert (best["best"], best["step"]) == (pytest.approx(distance, rel=1e-5), step)

    # It is the distance that `evaluate` gives for the same noise.
    scoring = ["--features", "random-cnn", "--count", 16, "--seed", -1, "--only", "samples", "--procs", 2]
    jobs.start(SCRIPT, "evaluate", "--checkpoint", watched, *scoring).succeeds()
    scores = json.loads((watched / "eval.json").read_text())["scores"]
    assert scores["model"]["frechet"] == pytest.approx(distance, rel=0.01)
    jobs.start(SCRIPT, "sample", "--checkpoint", plain, "--ema-length", 0.1).fails(2, "--snapshot-every")


@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_autoguidance_extrapolates_from_the_guides_estimate_with_the_same_label(prediction):
    process = Process(prediction=prediction, clip=False)
    model = random_model(process, classes=("a", "b"))
    guide = random_model(process, classes=("a", "b"), widths=(8, 8), blocks=1)
    x, labels = inputs(model.arch)[0], torch.tensor([0, 1, 0])

    def estimate(model, **flags):
        return drawing_of(model, SamplerOptions(**flags), World()).sampler.estimate(x, 400, labels)

    strong, weak = estimate(model), estimate(guide)
    assert (strong - weak).std() > 0.1
    guided = estimate(guided_by(model, guide), guidance=2.1)
    torch.testing.assert_close(guided, weak + 2.1 * (strong - weak), rtol=1e-4, atol=1e-4)


def test_a_weight_of_one_or_an_equal_guide_changes_nothing():
    model, other = Pipeline(random_model(), CPU), Pipeline(random_model(blocks=1), CPU)
    plain = model.sample(2, steps=3)
    assert torch.equal(model.sample(2, steps=3, guide=other), plain)
    assert torch.equal(model.sample(2, steps=3, guide=model, guidance=2), plain)
    assert not torch.equal(model.sample(2, steps=3, guide=other, guidance=2), plain)


@pytest.mark.parametrize(
    ("arch", "process", "words"),
    [
        ({"channels": 1}, {}, "image shape"),
        ({"classes": ("a",)}, {}, "classes"),
        ({}, {"prediction": "v"}, "prediction"),
        ({}, {"timesteps": 500}, "noise schedule"),
    ],
)
def test_a_guide_of_another_kind_is_refused(arch, process, words):
    model = random_model()
    with pytest.raises(InputError, match=words):
        guided_by(model, replace(model, arch=replace(model.arch, **arch), process=Process(**process)))
