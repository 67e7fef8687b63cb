"""Made-up speech: syllables of a buzz or a hiss through a few resonances, with pauses. It means nothing."""

import math

import numpy as np
from scipy import signal

from common.seeding import key

RATE = 16_000  # samples a second
SECONDS = 3
FORMANTS = ((250, 850), (800, 2300), (2200, 3100), (3200, 4200))  # hertz: the range of each resonance


def made_up_speech(name: str) -> np.ndarray:
    """int16 (RATE x SECONDS,): the same for the same name."""
    rng = np.random.default_rng(key("speech", name))
    pitch = math.exp(rng.uniform(math.log(85), math.log(250)))
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) < RATE * SECONDS:
        length = round(RATE * rng.uniform(0.05, 0.25))
        kind = rng.choice(["vowel", "hiss", "pause"], p=(0.6, 0.2, 0.2))
        if kind == "pause":
            parts.append(np.zeros(length))
            continue
        sound = _vowel(length, pitch, rng) if kind == "vowel" else _hiss(length, rng)
        loudness = math.exp(rng.normal(0 if kind == "vowel" else -1.8, 0.6))
        parts.append(sound / sound.std() * loudness * signal.windows.tukey(length, 0.6))
    speech = np.concatenate(parts)[: RATE * SECONDS]
    speech += rng.uniform(0.003, 0.03) * signal.lfilter([0.4], [1, -0.9], rng.standard_normal(len(speech)))  # the room
    return np.rint(speech * 25_000 / np.abs(speech).max()).astype(np.int16)


def _vowel(length: int, pitch: float, rng: np.random.Generator) -> np.ndarray:
    glide = np.linspace(rng.normal(0, 0.12), rng.normal(0, 0.12), length)
    cycles = np.cumsum(pitch * np.exp(glide)) / RATE
    pulses = np.diff(np.floor(cycles), prepend=0) + 0.01 * rng.standard_normal(length)
    sound = signal.lfilter([1], [1, -rng.uniform(0.75, 0.98)], pulses - pulses.mean())  # a voice has more bass
    for low, high in FORMANTS:
        sound = _resonating(sound, rng.uniform(low, high), rng.uniform(70, 250))
    return sound


def _hiss(length: int, rng: np.random.Generator) -> np.ndarray:
    return _resonating(rng.standard_normal(length), rng.uniform(2000, 7000), rng.uniform(800, 3000))


def _resonating(sound: np.ndarray, hertz: float, bandwidth: float) -> np.ndarray:
    radius = math.exp(-math.pi * bandwidth / RATE)
    return signal.lfilter([1], [1, -2 * radius * math.cos(2 * math.pi * hertz / RATE), radius**2], sound)
