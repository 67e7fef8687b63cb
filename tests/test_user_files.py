"""Files as other programs really write them, each against the result that its source gives."""

import shutil

import numpy as np
import pytest
from PIL import Image

from common import outputs
from common.config import Options
from common.errors import InputError
from common.world import World
from data.clouds import cloud_of, read_cloud
from data.gifs.scans import scan_of
from data.gvs.classes import read_classes
from data.gvs.poses import read_poses
from data.masks import read_mask
from data.meshes import read_mesh
from tests.conformance.scripts import DDPM, HOLO
from tests.jobs import ROOT, load_last, saved_steps
from tests.samples import noise_images
from tests.test_images import display_p3

CLOUDS = (
    *("points3D.txt", "paraview.csv", "survey.csv", "stamped.csv", "labelled.csv", "two_scans.pts"),
    *("no_face_property.ply", "vertex_lists.ply"),
)


@pytest.mark.parametrize("name", CLOUDS)
def test_clouds(outside_data, name):
    folder = outside_data("user_files")
    np.testing.assert_allclose(read_cloud(folder / name).points, np.loadtxt(folder / "truth.xyz"), rtol=1e-7)


def test_the_others(outside_data):
    folder = outside_data("user_files")
    for name, (triangles, area) in {"quad_and_triangle.ply": (3, 1.5), "texcoords.ply": (2, 1)}.items():
        mesh = read_mesh(folder / name)
        assert (len(mesh.triangles), mesh.areas().sum()) == (triangles, area)
    classes = read_classes(folder / "classes.csv")
    assert (classes.names[0], classes.colours[0], classes.ids[0]) == ("sky", (70, 130, 180), (0,))
    assert read_classes(folder / "labelmap.txt").names == ("background", "barn")
    masks = [read_mask(folder / name) for name in ("mask_on_transparent.png", "mask_0_1.png")]
    assert masks[0].sum() == 16 and np.array_equal(*masks)
    with pytest.raises(InputError, match=r"RelativeTime, Latitude, Longitude, Elevation.*--columns.*degrees"):
        read_cloud(folder / "unknown_header.csv")
    with pytest.raises(InputError, match=r"rx, ry, rz.*--columns"):
        read_poses(folder / "poses_named.csv")


def test_a_row_of_zeros_among_survey_coordinates_is_dropped_and_counted():
    points = np.random.default_rng(0).random((500, 3)) + np.array([4e5, 5e6, 300])
    scan = scan_of(cloud_of(np.vstack([points, [0, 0, 0]])), None, "a")
    np.testing.assert_allclose(scan.frame.to_file(scan.points), points, rtol=0, atol=1e-6)
    assert scan.remarks == ("dropped 1 stray (--keep-strays keeps them)",)
    scan = scan_of(cloud_of(np.vstack([points, [0, 0, 0]])), None, "a", keep_strays=True)
    assert scan.remarks == ("dropped 1 far from all others",)
    with pytest.raises(InputError, match="two frames"):
        scan_of(cloud_of(np.vstack([points, points[:20] - points[0]])), None, "a")


@pytest.mark.ci
@pytest.mark.parametrize("script", [DDPM], ids=str)
@pytest.mark.parametrize("value", [0, 255])
def test_a_mask_of_all_or_nothing_is_refused(script, jobs, unbroken, value):
    Image.new("L", (8, 8), value).save(jobs.folder / "mask.png")
    flags = ("--mode", "inpaint", "--mask", "mask.png", "--checkpoint", unbroken(1), "--output", "out")
    jobs.start(script.path, "sample", *flags).fails(2, "mask.png selects", "every" if value else "no pixel")


@pytest.mark.ci
@pytest.mark.parametrize("script", [HOLO], ids=str)
def test_another_photos_colours_never_join_a_hologram_and_an_input_is_never_replaced(script, jobs):
    def generate(*words):
        return jobs.start(
            script.path, "generate", "--method", "double-phase", "--slm", 24, 32, "--distance", 0.4, *words
        )

    for folder, pixels in zip("ab", noise_images(2, 16, 16, 3), strict=True):
        (jobs.folder / folder).mkdir()
        Image.fromarray(pixels).save(jobs.folder / folder / "photo.png")
    generate("a", "--channel", "r", "--output", "out").succeeds()
    (jobs.folder / "out/photo_recon.png").unlink()
    generate("b", "--channel", "g", "--output", "out").fails(2, "photo_phase_r.png", "another input")
    generate("b", "--channel", "g", "--output", "out", "--overwrite").succeeds()
    assert [path.name for path in jobs.folder.glob("out/*phase*")] == ["photo_phase_g.png"]

    (jobs.folder / "b/photo.png").rename(jobs.folder / "a/photo_recon.png")
    generate("a", "--output", "a", "--overwrite").fails(2, "photo_recon.png is an input")


@pytest.mark.ci
@pytest.mark.parametrize("script", [DDPM], ids=str)
def test_a_run_from_before_colour_profiles_goes_on_with_its_own_pixels(smoke):
    (data := smoke.jobs.folder / "data").mkdir()
    for index, pixels in enumerate(noise_images(10, 8, 8, 3)):
        Image.fromarray(pixels).save(data / f"{index}.png", icc_profile=display_p3())
    smoke.start("--data-dir", data, "--steps", 2, "--no-colour-profiles").succeeds()
    config = smoke.run / "config.yaml"
    config.write_text(config.read_text().replace("colour_profiles: false\n", ""))
    for steps in (3, 4):
        smoke.start("--data-dir", data, "--steps", steps).succeeds()
    assert saved_steps(smoke.run) == [2, 3, 4] and load_last(smoke.run)["config"]["colour_profiles"] is False
    smoke.start("--data-dir", data, "--colour-profiles").fails(2, "checksum")


def test_version_1_records_of_outputs_still_count_after_a_move(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/fixtures/outputs_v1", tmp_path / "moved")
    monkeypatch.setattr(outputs, "_command", "encode")
    monkeypatch.setattr(outputs, "_claimed", {})
    assert outputs.claim({folder / "out/result.txt": (folder / "photo.txt", "words")}, Options(), World()) == []
    (folder / "other.txt").write_text("another photo")
    with pytest.raises(InputError, match=r"made from another input \(/project/photo.txt"):
        outputs.claim({folder / "out/result.txt": (folder / "other.txt", "words")}, Options(), World())
