"""Four made-up screenshots, to score codecs on: python -m benchmarks.screenshots FOLDER.

No prior is trained on them. Their text is from the docstrings and code of Python's own `textwrap` and `heapq`.
"""

import heapq
import inspect
import sys
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from data.images import open_rgb
from data.made_up.builtin import scikit_image_files

SIZE = (768, 512)
PROSE = " ".join(heapq.__about__.split())


def font(size: int, family: str = "DejaVu Sans") -> ImageFont.FreeTypeFont:
    """One of the fonts that come with matplotlib."""
    return ImageFont.truetype(findfont(family), size)


def article() -> Image.Image:
    """A web page: a banner, a column of text and a photo."""
    page = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle([0, 0, SIZE[0], 56], "#1f4e79")
    draw.text((24, 14), "Heap queues", "white", font(24))
    draw.multiline_text((24, 80), textwrap.fill(PROSE[:900], 50), "#222222", font(15, "DejaVu Serif"), spacing=8)
    page.paste(open_rgb(scikit_image_files(["chelsea.png"])[0]).reduce(2), (500, 84))
    draw.multiline_text((500, 244), textwrap.fill(PROSE[900:1050], 34), "#666666", font(12), spacing=4)
    return page


def editor() -> Image.Image:
    """Code on a dark ground."""
    page = Image.new("RGB", SIZE, "#1e1e2e")
    draw = ImageDraw.Draw(page)
    mono = font(14, "DejaVu Sans Mono")
    for number, line in enumerate(inspect.getsource(textwrap.TextWrapper._handle_long_word).splitlines()[:25]):
        colour = "#6a9955" if line.lstrip().startswith("#") else "#9cdcfe" if "=" in line else "#d4d4d4"
        draw.text((8, 6 + 20 * number), f"{number + 1:>3}", "#6c7086", mono)
        draw.text((48, 6 + 20 * number), line, colour, mono)
    return page


def settings() -> Image.Image:
    """A dialog: a side bar, and rows with switches."""
    page = Image.new("RGB", (2 * SIZE[0], 2 * SIZE[1]), "#f3f3f3")  # twice the size, to smooth its curves
    draw = ImageDraw.Draw(page)
    draw.rectangle([0, 0, 380, 2 * SIZE[1]], "#e1e5ea")
    for row, words in enumerate(textwrap.wrap(PROSE, 36)[:8]):
        top = 40 + 120 * row
        draw.ellipse([30, top + 24, 78, top + 72], f"hsl({45 * row}, 70%, 50%)")
        draw.text((100, top + 30), words.split()[0].title(), "#202020", font(28))
        draw.rounded_rectangle([420, top, 1490, top + 100], 16, "white", "#d0d0d0", 2)
        draw.text((450, top + 32), words, "#202020", font(28))
        is_on = row % 3 != 1
        draw.rounded_rectangle([1360, top + 28, 1450, top + 72], 22, "#0067c0" if is_on else "#b0b0b0")
        draw.ellipse([1366 + 46 * is_on, top + 34, 1398 + 46 * is_on, top + 66], "white")
    return page.reduce(2)


def chart() -> Image.Image:
    """Curves and bars."""
    figure = Figure((SIZE[0] / 100, SIZE[1] / 100), dpi=100, layout="constrained")
    curves, bars = figure.subplots(2, 1)
    rng = np.random.default_rng(0)
    curves.plot(rng.normal(size=(80, 3)).cumsum(0), label=["train", "validation", "test"])
    curves.legend()
    curves.grid(alpha=0.3)
    bars.bar(range(16), rng.random(16), color=[f"C{number % 4}" for number in range(16)])
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def write_screenshots(folder: Path) -> None:
    """All four, as PNGs."""
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (article, editor, settings, chart):
        draw().save(folder / f"{draw.__name__}.png")


if __name__ == "__main__":
    write_screenshots(Path(sys.argv[1]))
