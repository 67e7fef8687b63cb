"""Converting a photo from its own colour space, such as a phone's Display P3, to sRGB."""

import io
from functools import lru_cache
from typing import Any

from PIL import Image

from common.errors import first_line, require, warn

MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # of each kind of profile


def in_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit image as RGB or RGBA in sRGB. With no profile, it is taken to be in sRGB already."""
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    profile = image.info.get("icc_profile")
    transform = _transform(profile) if isinstance(profile, bytes) and profile else None
    if transform is None:
        return plain

    own_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if transform.input_mode != own_mode:  # an editor changed the mode, and left the old profile in
        return plain
    converted = transform.apply((image if own_mode == "CMYK" else plain).convert(own_mode))
    if plain.mode == "RGBA":
        converted.putalpha(plain.getchannel("A"))
    return converted


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> Any:
    """None if there is nothing to convert. sRGB has many slightly different profiles, which all count as one."""
    cms = require("PIL.ImageCms", "Pillow")
    try:
        source = cms.ImageCmsProfile(io.BytesIO(profile))
        name = cms.getProfileDescription(source).lower()
        if "srgb" in name and not any(word in name for word in ("linear", "g10", "transfer")):
            return None
        mode = MODES[source.profile.xcolor_space.strip()]
        return cms.buildTransform(
            source, cms.createProfile("sRGB"), mode, "RGB", flags=cms.Flags.NOCACHE
        )  # for threads
    except (cms.PyCMSError, OSError, KeyError) as error:
        warn(f"an image's colour profile cannot be used ({first_line(error)}), so its colours are taken as sRGB")
        return None
