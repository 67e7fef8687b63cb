"""The flags that describe a display, which every command of train_holo.py takes, and the optics that they give."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from common.config import Options, flag, option
from common.errors import InputError, warn
from models.holo.optics import WAVELENGTHS, Optics

SUITABLE_WALK_OFF = 1.17  # over the SLM's shorter side, as on the papers' display at 20 cm


@dataclass(frozen=True, kw_only=True)
class Display(Options):
    """What is not given comes from the checkpoint or the phase file, else from the 1080p display of `Optics`."""

    channel: Literal["r", "g", "b", "rgb"] | None = option(None, "colour of the photo and the laser (default: g)")
    wavelength: tuple[float, ...] | None = option(
        None, "wavelength in nm: one, or one each for r, g and b (default: 638 520 450)", least=100, most=10**7
    )
    distance: float | None = option(None, "distance from the SLM to the picture, in cm (default: one that suits it)")
    pitch: tuple[float, ...] | None = option(
        None, "pixel pitch of the SLM, in micrometres (default: 6.4)", least=0.01, most=10**5
    )
    slm: tuple[int, ...] | None = option(None, "rows and columns of the SLM (default: 1088 1920)", least=8, most=8192)
    roi: tuple[int, ...] | None = option(
        None, "rows and columns that show the picture (default: 880 1600 at 1080p, else 13/16 of the SLM's)", least=7
    )
    band_limit: bool | None = option(None, "drop the frequencies that the FFT grid would alias (default: yes)")
    padding: bool | None = option(None, "zero-pad the field, so that light does not wrap around (default: yes)")
    aperture: tuple[float, ...] | None = option(
        None, "a Fourier filter: its radius, or two radii and perhaps a centre, where 1 is Nyquist; 0 is none"
    )
    dc_stop: tuple[float, ...] | None = option(None, "an ellipse of the spectrum to block, written as for --aperture")
    smooth_mask: bool | None = option(None, "blur the edges of the band limit and the filters (default: no)")

    def pair(self, name: str) -> tuple[Any, ...] | None:
        """A setting with a value for each axis, of which one may stand for both."""
        values = getattr(self, name)
        if values is None:
            return None
        if len(values) not in (1, 2):
            raise InputError(f"{flag(name)} takes one number, or two: for the rows and for the columns")
        return values[0], values[-1]

    def optics(self, channel: str, base: Optics | None = None, speak: bool = False) -> Optics:
        """`base` with the flags laid over it. Impossible optics raise; if `speak`, ill-matched ones warn."""
        chooses_distance = base is None and self.distance is None
        base = base or Optics(WAVELENGTHS[channel])
        given: dict[str, Any] = {
            "pitch": self.pair("pitch"),
            "slm": self.pair("slm"),
            "roi": self.pair("roi"),
            "wavelength": self._wavelength_of(channel),
            "distance": self.distance,
            "band_limit": self.band_limit,
            "padding": self.padding,
            "aperture": _ellipse(self.aperture),
            "dc_stop": _ellipse(self.dc_stop),
            "smooth_mask": self.smooth_mask,
        }
        if given["slm"] not in (None, base.slm) and given["roi"] is None:
            given["roi"] = default_roi(given["slm"])
        optics = replace(base, **{name: value for name, value in given.items() if value is not None})
        if chooses_distance:
            optics = replace(optics, distance=suitable_distance(optics))

        warning = optics.check_distance()
        if warning and speak:
            warn(warning)
        nearest_laser = min(WAVELENGTHS, key=lambda other: abs(WAVELENGTHS[other] - optics.wavelength))
        if nearest_laser != channel and speak:
            warn(f"{optics.wavelength:g} nm shows the photo's {channel} channel; --channel chooses another")
        return optics

    def _wavelength_of(self, channel: str) -> float | None:
        if self.wavelength is None:
            return None
        if len(self.wavelength) == 3:
            return self.wavelength["rgb".index(channel)]
        if len(self.wavelength) != 1 or self.channel == "rgb":
            raise InputError("--wavelength takes one number for one channel, or three: red, green and blue")
        return self.wavelength[0]

    def optics_settings(self, channel: str, optics: Optics) -> dict[str, Any]:
        """These flags with nothing left open. All three wavelengths stay, so that another --channel gets its own."""
        wavelengths = self.wavelength
        if wavelengths is None or len(wavelengths) != 3:
            wavelengths = tuple((WAVELENGTHS | {channel: optics.wavelength}).values())
        return asdict(optics) | {"channel": channel, "wavelength": wavelengths}


def default_roi(slm: tuple[int, ...]) -> tuple[int, ...]:
    """The papers' ROI on a 1080p panel, and 13/16 of each side on any other."""
    rows, columns = slm
    if columns == 1920 and 1072 <= rows <= 1088:
        return Optics.roi
    return tuple(max(side * 13 // 16, 7) for side in slm)  # SSIM's window needs 7


def suitable_distance(optics: Optics) -> float:
    """In cm, to two digits. All visible lasers get green's, so that the colours of a picture meet in one plane."""
    is_visible = 430 <= optics.wavelength <= 680
    reference = replace(optics, wavelength=WAVELENGTHS["g"]) if is_visible else optics
    return float(f"{SUITABLE_WALK_OFF * reference.matched_distance:.2g}")


def _ellipse(values: tuple[float, ...] | None) -> tuple[float, ...] | None:
    """One or two radii stand for a centred ellipse, and 0 for none."""
    if values is None or len(values) > 2:
        return values
    if not any(values):
        return ()
    return values[0], values[-1], 0.0, 0.0
