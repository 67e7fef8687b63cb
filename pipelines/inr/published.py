"""Other people's rate-distortion curves, for `evaluate --published`. The file is JSON:

{"VTM": {"images": ["kodim01", "kodim02"], "bpp": [0.15, 0.3], "psnr": [29.4, 32.0]}, ...}

`images` are the stems of the files that the means are over. Sets of photos differ by several dB, so a curve is drawn
only beside scores on the very same ones.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from common.errors import InputError, first_line, warn
from common.runtime.files import must_exist
from common.world import World


def read_published(path: Path, stems: Sequence[str], world: World) -> dict[str, list[tuple[float, float]]]:
    """(bpp, PSNR) of each codec in the file that was measured on these images. The others get a warning."""
    must_exist(path, "--published")
    curves = {}
    left_out = []
    try:
        for codec, entry in json.loads(path.read_bytes()).items():
            points = [(float(bpp), float(psnr)) for bpp, psnr in zip(entry["bpp"], entry["psnr"], strict=True)]
            if points and sorted(entry.get("images", [])) == sorted(stems):
                curves[codec] = points
            else:
                left_out.append(codec)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        expected = 'JSON with "images", "bpp" and "psnr" for each codec'
        raise InputError(f"--published {path} must be {expected} ({first_line(error)})") from None
    if left_out and world.is_main:
        warn(f'not drawn, as their "images" are not the {len(stems)} that are scored: {", ".join(left_out)}')
    return curves
