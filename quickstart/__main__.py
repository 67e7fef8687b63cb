"""Show what each script does, with the models that come with it. Nothing is downloaded."""

import argparse
import sys
import time
from itertools import count
from pathlib import Path

from common.runtime.files import write_text
from quickstart.page import Section, write_page, write_sheet
from quickstart.steps import STEPS


def set_aside(folder: Path) -> None:
    """Move an earlier quickstart's files into earlier/1/, and so on. Its user may have edited them, or added some."""
    earlier = folder / "earlier"
    aside = next(earlier / str(number) for number in count(1) if not (earlier / str(number)).exists())
    aside.mkdir(parents=True)
    for entry in sorted(set(folder.iterdir()) - {earlier, folder / ".quickstart"}):
        entry.rename(aside / entry.name)
    print(f"The last quickstart's files are now in {aside}.")


def main() -> None:
    """Run each step, and add its pictures to the page as soon as they exist."""
    parser = argparse.ArgumentParser(prog="./run quickstart", description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("runs/quickstart"), help="folder to write to")
    folder = parser.parse_args().output
    marker = folder / ".quickstart"
    if marker.exists():
        set_aside(folder)
    elif any(folder.glob("*")):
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
