"""The flags that describe a display, which every command of train_holo.py takes, and the optics that they give."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from common.config import Options, flag, option
from common.errors import InputError, warn
from models.holo.optics import WAVELENGTHS, Optics


@dataclass(frozen=True, kw_only=True)
class Display(Options):
    """What is not given comes from the checkpoint or the phase file, else from the 1080p display of `Optics`."""

    channel: Literal["r", "g", "b", "rgb"] | None = option(None, "colour of the photo and the laser (default: g)")
    wavelength: tuple[float, ...] | None = option(
        None, "in nm: the channel's, or one each for r, g and b (default: 638 520 450)", least=100, most=10**7
    )
    distance: float | None = option(None, "from the SLM to the picture, in cm (default: 20)")
    pitch: tuple[float, ...] | None = option(
        None, "of the pixels in micrometres (default: 6.4)", least=0.01, most=10**5
    )
    slm: tuple[int, ...] | None = option(None, "rows and columns of the SLM (default: 1088 1920)", least=8, most=8192)
    roi: tuple[int, ...] | None = option(None, "of the picture (default: 880 1600 at 1080p, else 13/16)", least=7)
    band_limit: bool | None = option(None, "drop the frequencies that the FFT grid would alias (default: yes)")
    padding: bool | None = option(None, "zero-pad, so that light does not wrap around (default: yes)")
    aperture: tuple[float, ...] | None = option(
        None, "a Fourier filter: its radius, or two radii and perhaps a centre, where 1 is Nyquist; 0 is none"
    )
    dc_stop: tuple[float, ...] | None = option(None, "block an ellipse of the spectrum, given in the same way")
    smooth_mask: bool | None = option(None, "blur the edges of the band limit and the filters (default: no)")

    def pair(self, name: str) -> tuple[Any, ...] | None:
        """A setting with a value for each axis, of which one may stand for both."""
        values = getattr(self, name)
        if values is not None and len(values) not in (1, 2):
            raise InputError(f"{flag(name)} takes one number, or two: for the rows and for the columns")
        return values and (values * 2)[:2]

    def optics(self, channel: str, base: Optics | None = None, speak: bool = False) -> Optics:
        """`base` with the flags laid over it. Impossible optics raise; if `speak`, ill-matched ones warn."""
        base = base or Optics(WAVELENGTHS[channel])
        given: dict[str, Any] = {name: self.pair(name) for name in ("pitch", "slm", "roi")}
        given |= {name: getattr(self, name) for name in ("distance", "band_limit", "padding", "smooth_mask")}
        given |= {name: _ellipse(getattr(self, name)) for name in ("aperture", "dc_stop")}
        if self.wavelength is not None:
            if len(self.wavelength) != 3 and (len(self.wavelength) != 1 or self.channel == "rgb"):
                raise InputError("--wavelength takes one number for one channel, or three: red, green and blue")
            given["wavelength"] = (self.wavelength * 3)["rgb".index(channel)]
        if given["slm"] not in (None, base.slm):
            given["roi"] = given["roi"] or default_roi(given["slm"])
        optics = replace(base, **{name: value for name, value in given.items() if value is not None})
        if (warning := optics.check_distance()) and speak:
            warn(warning)
        if speak and min(WAVELENGTHS, key=lambda other: abs(WAVELENGTHS[other] - optics.wavelength)) != channel:
            warn(f"{optics.wavelength:g} nm shows the photo's {channel} channel; --channel chooses another")
        return optics

    def settled(self, channel: str, optics: Optics) -> dict[str, Any]:
        """These flags with nothing left open. All three wavelengths stay, so that another --channel gets its own."""
        table = (
            self.wavelength
            if len(self.wavelength or ()) == 3
            else (WAVELENGTHS | {channel: optics.wavelength}).values()
        )
        return asdict(optics) | {"channel": channel, "wavelength": tuple(table or ())}


def default_roi(slm: tuple[int, ...]) -> tuple[int, ...]:
    return Optics.roi if slm[1] == 1920 and 1072 <= slm[0] <= 1088 else tuple(max(side * 13 // 16, 7) for side in slm)


def _ellipse(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
    if values is None or len(values) > 2:
        return values
    return (*(values * 2)[:2], 0.0, 0.0) if any(values) else ()
