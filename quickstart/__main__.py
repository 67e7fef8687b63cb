"""Show what each script does, with the models that come with it. Nothing is downloaded."""

import argparse
import sys
import time
from pathlib import Path

from common.files import write_text
from quickstart.page import Section, write_page, write_sheet
from quickstart.steps import STEPS


def main() -> None:
    """Run each step, and add its pictures to the page as soon as they exist."""
    parser = argparse.ArgumentParser(prog="./run quickstart", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("runs/quickstart"), help="folder to write to")
    folder = parser.parse_args().output
    # A second quickstart replaces the first one's files, so the folder must be its own.
    marker = folder / ".quickstart"
    if not marker.exists() and any(folder.glob("*")):
        parser.error(f"{folder} holds other files than a quickstart's: give an empty folder as --output")
    write_text(marker, "")
    page = folder / "index.html"
    sheet = folder / "results.png"

    started = time.monotonic()
    sections: list[Section] = []
    for step in STEPS:
        sections.append(step(folder))
        write_page(page, sections, is_finished=len(sections) == len(STEPS))
        print(f"\n[{len(sections)}/{len(STEPS)}, {time.monotonic() - started:.0f} s] {sections[-1].title}: {page}")
    write_sheet(sheet, sections)
    print(f"\nOpen {page.resolve()} in a browser. {sheet.name} beside it has the same as one picture.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
