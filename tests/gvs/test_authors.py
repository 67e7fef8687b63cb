"""The authors' checkpoints. Their files are not at hand, so the weights are random ones in their layout."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from common.errors import InputError
from models.gvs.paths import poses_at
from pipelines import gvs
from tests.gvs.authors_layout import AuthorsModel
from tests.jobs import ROOT, load_last
from tests.samples import noise_images, write_street_scenes

LABELS = torch.from_numpy(noise_images(20, 25) % 13).repeat_interleave(9, 0).repeat_interleave(7, 1)
PHOTO = torch.from_numpy(noise_images(3, 150, 300))
TURNED = torch.from_numpy(Rotation.from_euler("yxz", [[6, -3, 4]], degrees=True).as_matrix()).float()
POSES = {
    "still": poses_at(torch.zeros(1, 3)),
    "moved and turned": poses_at(torch.tensor([[0.3, -0.1, 0.2]]), TURNED),
    "through the first plane": poses_at(torch.tensor([[0, 0, 1.7]])),
}


@pytest.fixture(scope="module")
def theirs():
    model = AuthorsModel()
    model.render(LABELS, PHOTO, POSES["still"][0])
    return model


@pytest.mark.parametrize("name", POSES)
def test_their_weights_render_as_in_their_code(theirs, tmp_path, name):
    while_training = {"discriminator.discriminator_0.model0.0.weight": torch.ones(1), "vgg_loss.vgg.w": torch.ones(1)}
    torch.save(theirs.state | while_training, tmp_path / "gvsnet_model.pt")
    photo, chances = theirs.render(LABELS, PHOTO, POSES[name][0])
    views = gvs.load(tmp_path / "gvsnet_model.pt").render(LABELS, PHOTO, path=POSES[name])
    assert ((photo > 0.05) & (photo < 0.95)).float().mean() > 0.5 and photo.std((1, 2)).min() > 0.02
    torch.testing.assert_close(views.photos[0], photo, rtol=0, atol=1e-3)
    assert (views.labels[0] == chances.argmax(0)).float().mean() > 0.999
    assert views.inverse_depth.max() < 10


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {"weight": torch.ones(1)}, "neither a checkpoint"),
        (lambda state: state | {"sun.semantic_embedding.encoder.0.bias": torch.ones(1)}, "no place for its sun.sem"),
        (lambda state: {key: x for key, x in state.items() if "up_2.conv_s" not in key}, "up_2.conv_s"),
        (lambda state: state | {"spade_ltn.fc.weight": torch.ones(32 * 8, 256)}, "not square"),
    ],
)
def test_other_weights_are_named(theirs, tmp_path, change, words):
    torch.save(change(theirs.state), tmp_path / "a.pt")
    with pytest.raises(InputError, match=words):
        gvs.load(tmp_path / "a.pt")


@pytest.mark.ci
def test_their_demos_command_and_evaluate_and_their_uplifting_network(theirs, jobs):
    script = ROOT / "train_gvs.py"
    torch.save(theirs.state, jobs.folder / "gvsnet_model.pt")
    (jobs.folder / "samples").mkdir()
    Image.fromarray(LABELS.numpy()).save(jobs.folder / "samples/a_semantics.png")
    Image.fromarray(PHOTO.permute(1, 2, 0).numpy()).save(jobs.folder / "samples/a_color.png")
    flags = ["--dataset=carla_samples", "--data_path=samples", "--pre_trained_gvsnet=gvsnet_model.pt", "--gpu_id=-1"]
    jobs.start(script, "render", *flags, "--movement_type=forward", "--frames", 1, "--size", 128, 128).succeeds()
    written = np.asarray(Image.open(jobs.folder / "rendered/a_semantics/color_0000.png")).transpose(2, 0, 1)
    assert np.abs(written - 255 * theirs.render(LABELS, PHOTO, POSES["still"][0])[0].numpy()).max() < 1

    data = write_street_scenes(jobs.folder / "data")
    scoring = ["--data-dir", data, "--count", 1, "--features", "none"]
    assert (
        "psnr" in jobs.start(script, "evaluate", "--checkpoint", "gvsnet_model.pt", *scoring).succeeds().output.lower()
    )

    sun = {key.removeprefix("sun."): value for key, value in theirs.state.items() if key.startswith("sun.")}
    torch.save(sun, jobs.folder / "sun_model.pt")
    flags = ["--config", "smoke", "--data-dir", data, "--pre_trained_sun", "sun_model.pt", "--run-dir", "run"]
    jobs.start(script, *flags, "--steps", 1).succeeds()
    kept = load_last(jobs.folder / "run")["state"]["model"]["sun.body.out.weight"]
    assert torch.equal(kept, sun["conv_net.blending_alpha_seg_beta_pred.5.conv_1.weight"])
