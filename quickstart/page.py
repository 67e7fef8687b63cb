"""The quickstart's results as a web page, and as one picture."""

import html
import os
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.runtime.files import write_text
from data.images import read_image
from pipelines.report import new_figure, show_image, write_figure

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
section { margin-top: 2.5em; }
div { display: flex; gap: 12px; align-items: flex-start; }
figure { margin: 0; flex: 1; max-width: 512px; }
img { width: 100%; }
figcaption { color: #555; font-size: 14px; }
pre { background: #f3f3f3; padding: 0.8em; overflow-x: auto; }
"""


@dataclass(frozen=True)
class Section:
    """What one step shows."""

    title: str
    text: str
    commands: list[str]
    pictures: dict[str, Path]  # by caption


def write_page(path: Path, sections: Sequence[Section], is_finished: bool) -> None:
    """An HTML file that links to the pictures. Until it is finished, a browser reloads it by itself."""
    lines = ["<!doctype html>", '<meta charset="utf-8">', "<title>Quintet</title>", f"<style>{STYLE}</style>"]
    if not is_finished:
        lines.append('<meta http-equiv="refresh" content="5">')
    lines.append("<h1>Quintet's quickstart</h1>")
    lines.append("<p>All of this was made on your machine just now. Try each command on a file of your own.</p>")

    for section in sections:
        lines.append(f"<section><h2>{html.escape(section.title)}</h2><p>{html.escape(section.text)}</p><div>")
        for caption, picture in section.pictures.items():
            link = urllib.parse.quote(os.path.relpath(picture, path.parent))
            words = html.escape(caption)
            lines.append(f'<figure><img src="{link}" alt="{words}"><figcaption>{words}</figcaption></figure>')
        commands = "\n".join(section.commands)
        lines.append(f"</div><pre>{html.escape(commands)}</pre></section>")
    write_text(path, "\n".join(lines) + "\n")


def write_sheet(path: Path, sections: Sequence[Section]) -> None:
    """The same pictures in one PNG, for a machine with no browser. An animation shows its first frame."""
    figure = new_figure(16, 9.6)
    for panel, section in zip(figure.subfigures(3, 2, wspace=0.04).flat, sections, strict=True):
        panel.suptitle(section.title, weight="bold", size=14)
        images = [read_image(picture) for picture in section.pictures.values()]
        widths = [image.shape[2] / image.shape[1] for image in images]
        row = panel.subplots(1, len(images), squeeze=False, width_ratios=widths)[0]
        for axes, caption, image in zip(row, section.pictures, images, strict=True):
            show_image(axes, image, interpolation="antialiased")
            axes.set_title(caption, size=11)
    write_figure(path, figure)
