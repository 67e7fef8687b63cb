"""The README's first command, as a real process, and the weights that it shows."""

import html
import re
import sys
import urllib.parse

import pytest
from PIL import Image

from data.images import read_image
from quickstart import __main__ as quickstart
from quickstart.page import Section, write_page
from tests.jobs import ROOT, metrics, starts


def test_each_method_ships_small_weights_with_a_card():
    files = list(ROOT.glob("pipelines/*/weights/*.safetensors"))
    sizes = [file.stat().st_size for file in files]
    assert {file.parts[-3] for file in files} == {"ddpm", "gifs", "gvs", "holo", "inr"}
    assert max(sizes) <= 6_000_000 and sum(sizes) <= 20_000_000
    assert all(file.with_suffix(".md").exists() for file in files)


def test_a_folders_name_stays_text_in_the_page(tmp_path):
    name = "<b>a & #1"
    write_page(tmp_path / "index.html", [Section("t", "t", [f"cd {name}"], {"c": tmp_path / name / "a.png"})], True)
    page = (tmp_path / "index.html").read_text()
    assert "<b>" not in page and f"cd {name}" in html.unescape(page)
    assert 'src="%3Cb%3Ea%20%26%20%231/a.png"' in page


def test_a_folder_with_a_users_files_is_refused(jobs):
    mine = jobs.folder / "work/training/notes.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    jobs.start(sys.executable, "-m", "quickstart", "--output", "work", env={"PYTHONPATH": str(ROOT)}).fails(
        2, "--output"
    )
    assert mine.read_text() == "mine"


def test_a_second_quickstart_loses_nothing_of_the_first(tmp_path, monkeypatch):
    def step(folder):
        assert not (folder / "inputs").exists()
        (folder / "inputs").mkdir()
        Image.new("RGB", (4, 4)).save(folder / "inputs/street.png")
        return Section("t", "t", [], {"c": folder / "inputs/street.png"})

    monkeypatch.setattr(quickstart, "STEPS", [step])
    monkeypatch.setattr(quickstart, "write_sheet", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["quickstart", "--output", str(tmp_path)])
    for edit in "abc":
        quickstart.main()
        (tmp_path / "inputs/street.png").write_text(edit)
    assert [file.read_text() for file in sorted(tmp_path.rglob("street.png"))] == ["a", "b", "c"]


@pytest.mark.ci
def test_the_quickstart_shows_all_five_and_a_resumed_training(jobs):
    env = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    output = jobs.start(sys.executable, "-m", "quickstart", "--output", "first minute", env=env).succeeds(1500).output
    assert "warning" not in output.lower()
    folder = jobs.folder / "first minute"
    page = (folder / "index.html").read_text()
    assert page.count("<h2>") == 6 and "refresh" not in page
    pictures = [folder / urllib.parse.unquote(link) for link in re.findall('src="(.*?)"', page)]
    assert len(pictures) == 13
    for picture in [*pictures, folder / "results.png"]:
        assert read_image(picture).std() > 0.03, picture
    assert Image.open(folder / "views/photos.gif").n_frames == 24
    assert (folder / "compression/astronaut.inr").stat().st_size == 512 * 512 * 0.25 / 8

    first, second = starts(folder / "training")
    assert first["world_size"] == second["world_size"] == 2 and 0 == first["step"] < second["step"] < 400
    log = metrics(folder / "training")
    assert {*range(10, 401, 10)} <= {line["step"] for line in log} and log[-1]["loss"] < log[0]["loss"] / 2
