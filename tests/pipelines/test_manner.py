"""What the five tools have in common for a user: their help, -o, one file as --output, and paths in the APIs."""

import importlib
import re
from dataclasses import fields

import numpy as np
import pytest
import torch
from PIL import Image

from common.config import flag
from common.errors import InputError, counted
from common.runtime.argument_parser import config_class
from data.meshes import read_mesh
from pipelines import gifs, gvs, holo, inr
from pipelines.options import named_file, require_folder
from tests.conformance.scripts import COMBINER, DDPM, GIFS, GVS, HOLO
from tests.jobs import ROOT
from tests.release import documented
from tests.samples import write_input

NAMES = ["run_inr_compress", "train_ddpm", "train_gifs", "train_gvs", "train_holo", "examples.train_photo_codec"]


def listed_flags(text):
    return re.findall(r"(?m)^  (?:-\w(?: PATH)?, )?(--[\w-]+)", text)


@pytest.mark.parametrize("name", NAMES)
def test_each_help_opens_with_an_example_and_the_main_flags(name):
    script = importlib.import_module(name)
    for command in documented.flags(script):
        text = documented.parser_of(script, command).format_help()
        config = config_class(getattr(script, command))
        main = config.MAIN_FLAGS.split()
        assert 2 <= len(main) <= 7 and set(main) <= {spec.name for spec in fields(config)}, command
        assert listed_flags(text)[: len(main)] == [flag(one) for one in main], command
        example = ".py --config" if command == "train" else f".py {command} "
        assert example in text[: text.index("main settings")], command


def test_a_help_leaves_out_what_does_nothing_but_the_command_still_takes_it():
    script = importlib.import_module("run_inr_compress")
    idle = {"--seed", "--device", "--precision", "--compile", "--image-bits"}
    assert idle <= set(listed_flags(documented.parser_of(script, "encode").format_help()))
    assert not idle & set(listed_flags(documented.parser_of(script, "decode").format_help()))
    assert idle <= set(documented.flags(script)["decode"].split())


def test_an_output_is_a_file_only_if_it_is_named_like_one(tmp_path):
    (tmp_path / "old.ply").mkdir()
    assert named_file(tmp_path / "a.ply", [".ply"]) == tmp_path / "a.ply"
    assert [named_file(path, [".ply"]) for path in (None, tmp_path / "lr0.01", tmp_path / "old.ply")] == [None] * 3
    for suffixes, inputs, message in [([".obj"], 1, "must end in .obj"), ([".ply"], 2, "2 inputs")]:
        with pytest.raises(InputError, match=message):
            named_file(tmp_path / "a.ply", suffixes, inputs)
    with pytest.raises(InputError, match="several"):
        require_folder(tmp_path / "a.ply")


def test_counts_in_messages():
    assert [counted(count, "mesh", "meshes") for count in (0, 1, 1200)] == ["0 meshes", "1 mesh", "1,200 meshes"]


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.mark.ci
def test_a_photo_goes_to_the_files_that_o_names_and_the_api_reads_both(jobs):
    write_input(photo := jobs.folder / "photo.png", seed=0)
    output = jobs.start(COMBINER.path, "encode", photo, "--effort", "fast", "-o", "out/small.inr").succeeds().output
    jobs.start(COMBINER.path, "decode", "out/small.inr", "-o", "out/back.png").succeeds()
    assert "1 image, on cpu" in output and visible(jobs.folder / "out") == ["back.png", "small.inr", "small.inr.json"]
    codec = inr.load()
    assert codec.encode(str(photo), effort="fast") == (jobs.folder / "out/small.inr").read_bytes()
    decoded = codec.decode(jobs.folder / "out/small.inr").permute(1, 2, 0).numpy()
    np.testing.assert_array_equal(decoded, Image.open(jobs.folder / "out/back.png"))


@pytest.mark.ci
def test_a_cloud_goes_to_the_mesh_that_o_names_and_the_api_reads_it(jobs):
    write_input(scan := jobs.folder / "scan.xyz", seed=0)
    jobs.start(GIFS.path, "generate", scan, "--resolution", 16, "-o", "out/mesh.ply").succeeds()
    assert visible(jobs.folder / "out") == ["mesh.ply", "mesh_preview.png"]
    from_api = gifs.load().reconstruct(scan, resolution=16)
    np.testing.assert_allclose(read_mesh(jobs.folder / "out/mesh.ply").vertices, from_api.vertices, atol=1e-5)


@pytest.mark.ci
def test_samples_and_exports_go_to_the_file_that_o_names(jobs):
    jobs.start(DDPM.path, "export", "-o", "out/digits.safetensors").succeeds()
    flags = ("--checkpoint", "out/digits.safetensors", "--count", 2, "--sample-steps", 1)
    jobs.start(DDPM.path, "sample", *flags, "-o", "out/two.png").succeeds()
    assert visible(jobs.folder / "out") == ["digits.safetensors", "two.png"]


@pytest.mark.parametrize(("script", "command"), [(GVS, "render"), (HOLO, "generate")], ids=str)
def test_a_command_with_several_files_for_each_input_wants_a_folder(jobs, script, command):
    jobs.start(script.path, command, ROOT / "examples/street.png", "-o", "a.png").fails(2, "give a folder")


def test_views_and_holograms_come_from_paths_as_from_pixels(tmp_path):
    model = gvs.load()
    labels = np.arange(64, dtype=np.uint8).reshape(8, 8) % 3
    palette = np.array(list(model.model.classes.by_colour()), np.uint8)
    expected = np.array(list(model.model.classes.by_colour().values()))[labels]
    Image.fromarray(palette[labels]).save(tmp_path / "map.png")
    write_input(photo := tmp_path / "photo.png", seed=0)
    from_files = model.render(tmp_path / "map.png", str(photo), frames=1)
    assert torch.equal(from_files.photos, model.render(expected, Image.open(photo), frames=1).photos)

    display = holo.load(slm=(64, 64), distance=1)
    assert torch.equal(display.generate(photo).phase, display.generate(Image.open(photo)).phase)
