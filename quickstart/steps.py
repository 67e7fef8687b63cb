"""The quickstart's steps. Each runs a script's own commands in `folder`, and says which pictures to show."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch

from common.runtime.run_record import read_metrics
from data.images import open_rgb, read_image, write_image
from data.images.grids import write_gif
from data.made_up.builtin import scikit_image_files
from pipelines.inr.baselines import at_size, available, sweep
from pipelines.report import new_figure, write_figure
from quickstart.commands import ROOT, run
from quickstart.made_up_scan import write_scan
from quickstart.page import Section

TRAINING_STEPS = 400


def compress_a_photo(folder: Path) -> Section:
    """Ours beside the best standard codec that Pillow has, in as many bytes. Both aim at the eye."""
    output = folder / "compression"
    photo = _copy_of("astronaut.png", folder)
    file = output / "astronaut.inr"
    commands = [
        run("run_inr_compress.py", "encode", photo, "--bpp", 0.25, "--output", output),
        run("run_inr_compress.py", "decode", file, "--output", output),
    ]

    size = file.stat().st_size
    original = np.array(open_rgb(photo)).transpose(2, 0, 1)
    codec = "AVIF" if available("AVIF", original) else "JPEG"
    as_usually_saved = {"speed": 6, "subsampling": "4:2:0", "advanced": {}} if codec == "AVIF" else {}
    _, theirs = at_size(sweep(codec, original, **as_usually_saved), size)
    write_image(output / "other_codec.png", torch.from_numpy(theirs.decoded))
    pictures = {
        "The photo": photo,
        f"Ours: {size:,} bytes": output / photo.name,
        f"{codec}: {theirs.size:,} bytes": output / "other_codec.png",
    }
    text = f"The file has exactly the size that you ask for. {codec}, at Pillow's defaults, has its largest that fits."
    return Section("A photo, compressed", text, commands, pictures)


def fly_through_a_street(folder: Path) -> Section:
    """The page shows only the photos. The command's own GIF has labels and disparity beside them."""
    labels = ROOT / "examples" / "street.png"
    output = folder / "views"
    flags = ("--path", "circle", "--frames", 24, "--amplitude", 0.4, "--glb")
    command = run("train_gvs.py", "render", labels, *flags, "--output", output)

    photos = [read_image(path) for path in sorted((output / labels.stem).glob("color_*.png"))]
    write_gif(output / "photos.gif", (255 * torch.stack(photos)).round().byte(), seconds=2, is_loop=True)
    pictures = {"The only input: labels": _copied(labels, folder), "A fly-through": output / "photos.gif"}
    text = "From a flat map of classes, the model guesses depth and colours. scene.glb opens in any glTF viewer."
    return Section("A street, from new viewpoints", text, [command], pictures)


def mesh_a_scan(folder: Path) -> Section:
    """The preview's top row has the points, the bare mesh and the coloured one."""
    output = folder / "mesh"
    scan = folder / "inputs" / "rider.xyz"
    write_scan(scan)
    command = run("train_gifs.py", "generate", scan, "--checkpoint", "scans-v2", "--up", "y", "--output", output)

    top_row, _ = read_image(output / "rider_preview.png").chunk(2, dim=1)
    pictures = {}
    for index, caption in enumerate(("Noisy points", "The mesh", "With their colours")):
        pictures[caption] = output / f"panel_{index}.png"
        write_image(pictures[caption], top_row.chunk(3, dim=2)[index])
    text = "The points of this made-up scan have no normals, and the surface need not be closed. The mesh is rider.obj."
    return Section("A scan, meshed", text, [command], pictures)


def make_a_hologram(folder: Path) -> Section:
    """One phase map for each colour of laser."""
    output = folder / "hologram"
    photo = _copy_of("coffee.png", folder)
    display = ("--slm", 512, 768, "--pitch", 8, "--distance", 15, "--channel", "rgb")
    command = run("train_holo.py", "generate", photo, *display, "--output", output)
    pictures = {"Green's phase map": output / "coffee_phase_g.png", "The light, 15 cm on": output / "coffee_recon.png"}
    text = "A holographic display only delays laser light. These delays make it form a photo, here in simulation."
    return Section("A colour hologram", text, [command], pictures)


def draw_digits(folder: Path) -> Section:
    """With few sampling steps, which are enough for digits."""
    output = folder / "digits"
    command = run("train_ddpm.py", "sample", "--count", 49, "--sample-steps", 25, "--output", output)
    text = "A diffusion model turns noise into pictures like those that it was trained on."
    return Section("Digits, from noise", text, [command], {"New digits": output / "grid.png"})


def train_and_resume(folder: Path) -> Section:
    """Two ranks on the CPU, which every machine has."""
    run_dir = folder / "training"
    ranks = ("--procs", 2, "--device", "cpu")
    flags = ("--config", "demo", "--steps", TRAINING_STEPS, "--log-every", 10, *ranks, "--run-dir", run_dir)

    def is_a_third_done() -> bool:
        return any(line["step"] >= TRAINING_STEPS / 3 for line in read_metrics(run_dir))

    commands = [run("train_ddpm.py", *flags, stop_when=is_a_third_done) + "  # then Ctrl-C"]
    commands.append(run("train_ddpm.py", *flags))

    stopped_at = json.loads((run_dir / "run.json").read_text())["starts"][-1]["step"]
    _draw_losses(folder / "loss.png", run_dir, stopped_at)
    pictures = {"The loss": folder / "loss.png", "Its digits so far": max((run_dir / "samples").glob("*.png"))}
    text = (
        f"A new diffusion model on two processes. Ctrl-C stopped it at step {stopped_at}, and the same command went on"
        " from there. `./run demo ddpm` trains it to the end."
    )
    return Section("A training, stopped and resumed", text, commands, pictures)


def _draw_losses(path: Path, run_dir: Path, stopped_at: int) -> None:
    metrics = read_metrics(run_dir)
    figure = new_figure(5, 4)
    axes = figure.subplots()
    axes.plot([line["step"] for line in metrics], [line["loss"] for line in metrics])
    axes.axvline(stopped_at, color="grey", linestyle="--", label="stopped and resumed")
    axes.set(xlabel="step")
    axes.legend()
    write_figure(path, figure)


def _copy_of(photo: str, folder: Path) -> Path:
    """One of the photos that come with scikit-image."""
    return _copied(scikit_image_files([photo])[0], folder)


def _copied(file: Path, folder: Path) -> Path:
    """Into the folder, so that the page still shows it after a move."""
    (folder / "inputs").mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(file, folder / "inputs" / file.name))


# A quick one comes first, so that there is soon something to look at.
STEPS = (make_a_hologram, fly_through_a_street, compress_a_photo, mesh_a_scan, draw_digits, train_and_resume)
