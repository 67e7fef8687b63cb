"""A made-up optical bench with a camera, to try calibration with no hardware.

It shares no code with the model that `calibrate` fits, and has faults which that cannot express: a flickering panel,
a ghost from the camera's cover glass, and perhaps dust on the way. Lengths are in pixels of the SLM.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from models.holo.optics import Optics

FULL_SCALE = 4095  # of a 12-bit camera, which saves its counts in the top bits of 16
ELECTRONS = 20_000  # at full scale
READ_NOISE = 6  # electrons
EXPOSURE = 0.6  # of full scale, which 99.9% of a random phase's speckle stays below


class SimulatedBench:
    """The `seed` draws its faults and its camera. `faults` scales the optical ones: 1 is usual, and 0 is ideal.

    `dust` counts specks between the SLM and the picture. `phases` are what each grey should give, in radians; by
    default they fall evenly from pi to -pi.
    """

    def __init__(
        self,
        optics: Optics,
        seed: int = 0,
        faults: float = 1.0,
        dust: int = 0,
        phases: Sequence[float] | None = None,
        sampling: int = 2,
    ) -> None:
        self.optics = optics
        self.sampling = sampling
        self.rng = np.random.default_rng([seed, 0])
        self.y, self.x = np.ix_(*((np.arange(side * sampling) + 0.5) / sampling - side / 2 for side in optics.slm))
        self._draw_camera()
        self._draw_panel(faults, np.linspace(math.pi, -math.pi, 256) if phases is None else np.asarray(phases))
        self._draw_light(faults)
        self._draw_path(faults, dust)

        speckle = self._sensor_light(self.rng.integers(len(self.response), size=optics.slm))
        self.exposure = EXPOSURE / np.quantile(speckle[self._is_in_roi], 0.999)

    def _draw_panel(self, faults: float, phases: np.ndarray) -> None:
        uniform = self.rng.uniform
        bend = uniform(-0.3, 0.3) * np.cos(phases / 2) + uniform(-0.15, 0.15) * np.sin(phases)
        self.response = (1 - faults * uniform(0.02, 0.12)) * phases + faults * bend
        self.crosstalk = faults * uniform(0.25, 0.38, 2)  # a Gaussian's deviation along each axis
        self.flicker = faults * 0.01  # the range swings by this share during an exposure

    def _draw_light(self, faults: float) -> None:
        uniform = self.rng.uniform
        y, x = (2 * axis / max(self.optics.slm) for axis in (self.y, self.x))  # the longer side goes from -1 to 1
        off_centre = (y - uniform(-0.15, 0.15)) ** 2 + (x - uniform(-0.15, 0.15)) ** 2
        beam = np.exp(-faults * off_centre / uniform(1.8, 2.6) ** 2)
        beam = beam * self._specks(8, min(faults, 1) * 0.6)

        # Astigmatism, coma, trefoil and spherical aberration. A tilt or a defocus would be no more than another place
        # of the camera, so they are taken out.
        radius2 = y**2 + x**2
        shapes = (y * x, y**2 - x**2, y * radius2, x * radius2, y * (y**2 - 3 * x**2), radius2**2)
        aberration = sum(self.rng.normal() * shape for shape in shapes)
        for shape in (1 + 0 * radius2, y + 0 * x, x + 0 * y, radius2 - radius2.mean()):
            aberration = aberration - shape * (aberration * shape).sum() / (shape**2).sum()
        self.aberration = aberration * faults * uniform(1.5, 2.5) / np.ptp(aberration)

        self.source = (beam * np.exp(1j * self.aberration)).astype(np.complex64)
        unmodulated = faults * math.sqrt(uniform(0.01, 0.03)) * np.exp(2j * math.pi * uniform())
        self.reflection = (unmodulated * beam).astype(np.complex64)  # from the front glass, before any aberration

    def _specks(self, count: int, opacity: float) -> np.ndarray:
        """The transmission of a dusty surface."""
        clear = np.ones((self.y.size, self.x.size), np.float32)
        for _ in range(count):
            row, column = self.rng.uniform(-0.5, 0.5, 2) * self.optics.slm
            radius = self.rng.uniform(0.01, 0.025) * min(self.optics.slm) + 1
            clear *= 1 - opacity * np.exp(-((self.y - row) ** 2) / radius**2) * np.exp(
                -((self.x - column) ** 2) / radius**2
            )
        return clear

    def _draw_path(self, faults: float, dust: int) -> None:
        self.distance = self.optics.distance * (1 + faults * self.rng.uniform(-0.02, 0.02))  # cm
        self.ghost = faults * 0.004  # of the field, which comes again from 5% further away
        self.dust = self._specks(dust, 0.8) if dust else None  # a tenth of the way before the picture
        self._transfers: dict[float, np.ndarray] = {}

    def _draw_camera(self) -> None:
        uniform = self.rng.uniform
        self.angle = math.pi / 2 * self.rng.integers(4) + uniform(-0.1, 0.1)
        self.is_mirrored = bool(self.rng.integers(2))
        self.magnification = uniform(1.5, 2.5)
        self.distortion = uniform(-0.03, 0.03)  # at the ROI's corners
        self.keystone = uniform(-0.02, 0.02, 2)
        self.dark = uniform(0.01, 0.05)  # of full scale

        sides = np.array(self.optics.roi)
        turned = abs(math.cos(self.angle)) * sides + abs(math.sin(self.angle)) * sides[::-1]
        self.frame_size = tuple((self.magnification * turned * uniform(1.15, 1.3, 2)).astype(int).tolist())
        self.centre = np.array(self.frame_size) * uniform(0.48, 0.52, 2)

        places = self.roi_places(np.indices(self.frame_size) + 0.5)
        self._is_in_roi = ((places > 0) & (places < sides[:, None, None])).all(0)
        margins = np.array(self.optics.margins)[:, None, None]
        self._looks_at = ((places + margins) * self.sampling - 0.5).astype(np.float32)

    def roi_places(self, pixels: np.ndarray) -> np.ndarray:
        """Where rows and columns of the frame (2, H, W) lie in the ROI. Both count from their upper left corner."""
        down, across = (pixels - self.centre[:, None, None]) / self.magnification
        reach = math.hypot(*self.optics.roi) / 2
        stretch = 1 + self.distortion * (down**2 + across**2) / reach**2
        stretch = stretch / (1 + (self.keystone[0] * down + self.keystone[1] * across) / reach)
        y = stretch * (math.cos(self.angle) * down - math.sin(self.angle) * across)
        x = stretch * (math.sin(self.angle) * down + math.cos(self.angle) * across)
        return np.stack([y, -x if self.is_mirrored else x]) + np.array(self.optics.roi)[:, None, None] / 2

    def _carried(self, field: np.ndarray, distance: float, ghost: float = 0.0) -> np.ndarray:
        """The angular spectrum method, over `distance` cm."""
        size = tuple(2 * side for side in field.shape)
        if distance not in self._transfers:
            transfer = self._transfer(size, distance)
            if ghost:
                transfer += ghost * self._transfer(size, distance + 0.05 * self.distance)
            self._transfers[distance] = transfer
        spectrum = fft.fft2(field, size) * self._transfers[distance]
        return fft.ifft2(spectrum, overwrite_x=True)[: field.shape[0], : field.shape[1]]

    def _transfer(self, size: tuple[int, ...], distance: float) -> np.ndarray:
        wavelength = self.optics.wavelength / 1000  # all in micrometres
        z = distance * 10_000
        pitch_y, pitch_x = self.optics.pitch
        fy = fft.fftfreq(size[0], pitch_y / self.sampling)[:, None]
        fx = fft.fftfreq(size[1], pitch_x / self.sampling)
        cosine = np.sqrt(np.maximum(1 - wavelength**2 * (fy**2 + fx**2), 0))
        passes = abs(z * wavelength * fy) < self.optics.slm[0] * pitch_y  # the rest would wrap round the padded grid
        passes = passes & (abs(z * wavelength * fx) < self.optics.slm[1] * pitch_x)
        for ellipse, lets_through in ((self.optics.aperture, True), (self.optics.dc_stop, False)):
            if ellipse:
                radius_y, radius_x, centre_y, centre_x = ellipse
                away = ((2 * pitch_y * fy - centre_y) / radius_y) ** 2 + ((2 * pitch_x * fx - centre_x) / radius_x) ** 2
                passes &= (away <= 1) == lets_through
        return (passes * np.exp(2j * math.pi * z / wavelength * (cosine - 1))).astype(np.complex64)

    def _intensity(self, greys: np.ndarray, further: float = 0.0) -> np.ndarray:
        """In the picture's plane, over an area as large as the SLM."""
        phase = self.response.astype(np.float32)[greys].repeat(self.sampling, 0).repeat(self.sampling, 1)
        phase = ndimage.gaussian_filter(phase, self.crosstalk * self.sampling, mode="nearest")
        intensities = []
        for swing in {1 - self.flicker, 1 + self.flicker}:
            field = self.source * np.exp(1j * swing * phase) + self.reflection
            left = self.distance + further
            if self.dust is not None:
                field = self._carried(field, 0.9 * self.distance) * self.dust
                left -= 0.9 * self.distance
            intensities.append(abs(self._carried(field, left, self.ghost)) ** 2)
        return np.mean(intensities, axis=0)

    def picture(self, greys: np.ndarray, further: float = 0.0) -> np.ndarray:
        """The true intensity on each pixel of the ROI, which no camera has blurred; perhaps `further` cm away."""
        rows, columns = self.optics.slm
        pixels = self._intensity(greys, further).reshape(rows, self.sampling, columns, self.sampling).mean((1, 3))
        top, left = self.optics.margins
        return pixels[top : top + self.optics.roi[0], left : left + self.optics.roi[1]]

    def _sensor_light(self, greys: np.ndarray) -> np.ndarray:
        blur = 0.45 * self.sampling / self.magnification  # of the lens, and of a camera pixel's own area
        light = ndimage.map_coordinates(ndimage.gaussian_filter(self._intensity(greys), blur), self._looks_at, order=3)
        down, across = np.ix_(*(np.linspace(-1, 1, side) for side in self.frame_size))
        return light.clip(0) * (1 - 0.05 * (down**2 + across**2))  # the corners are darker

    def capture(self, greys: np.ndarray) -> np.ndarray:
        """The camera's frame, uint16, while the SLM shows these uint8 `greys`. Each call has new noise."""
        electrons = self.rng.poisson(ELECTRONS * self.exposure * self._sensor_light(greys))
        electrons = electrons + self.rng.normal(0, READ_NOISE, self.frame_size)
        counts = (FULL_SCALE * (electrons / ELECTRONS + self.dark)).round().clip(0, FULL_SCALE)
        return counts.astype(np.uint16) << 4
