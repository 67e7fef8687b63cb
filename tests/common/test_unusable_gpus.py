"""A box whose GPU this torch counts, and cannot use."""

import json

import pytest

from tests.conformance.scripts import HOLO, LATENT, TEMPLATE
from tests.jobs import ROOT
from tests.samples import write_input

# As PyPI's torch on a driver for CUDA 12, or on a V100: NVML counts the cards, and their first use fails.
OLD_BOX = """
import runpy, sys, torch

def start():
    raise RuntimeError(cause)

cause = sys.argv[1]
torch.cuda.device_count = lambda: 2
torch.cuda._lazy_init = start
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
CARD = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def on_old_box(jobs):
    (jobs.folder / "old_box.py").write_text(OLD_BOX)
    return lambda cause, *words: jobs.start("old_box.py", cause, *words)


@pytest.mark.parametrize(("cause", "words"), [(DRIVER, "too old (found version 12040)"), (CARD, "no kernel image")])
def test_training_stops_and_a_command_goes_on_with_the_cpu(jobs, on_old_box, cause, words):
    on_old_box(cause, TEMPLATE.path, "--config", "smoke").fails(2, words, "cu126", "--device cpu")
    assert not (jobs.folder / "runs").exists()

    write_input(jobs.folder / "a.png", seed=0)
    generate = (HOLO.path, "generate", "a.png", "--slm", 32, 32, "--distance", 0.6)
    on_old_box(cause, *generate, "--device", "cuda").fails(2, words)
    output = on_old_box(cause, *generate).succeeds().output
    assert "going on with the CPU" in output and words in output and ", on cpu" in output
    assert list(json.loads((jobs.folder / "holograms/optics.json").read_text())["holograms"]) == ["a_phase_g.png"]


def test_decoding_never_asks_for_a_gpu(on_old_box):
    output = on_old_box(DRIVER, LATENT.path, "decode", ROOT / "tests/fixtures/context_v1_photo.inr").succeeds().output
    assert ", on cpu" in output and "warning" not in output
