"""What `calibrate` leaves: the bench's file, eval.json, and report.png with each fault that was found."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import warn
from common.runtime.files import Opener, write_json
from common.world import World
from data.holo.bench_folder import BenchFolder
from models.holo.camera import exposed_like
from models.holo.propagator import Propagator, unit_field
from pipelines.holo.bench.calibration import FILE, Calibration
from pipelines.holo.bench.checks import Captures
from pipelines.holo.bench.options import CalibrateConfig
from pipelines.report import WIDTH, aligned, claim_report, new_figure, write_figure

SHOWN = 3  # held-out captures
POOR_DB = 28
CONVENTION = (
    "PSNR of the amplitude on each pixel of the ROI, between a capture that was not fitted to and its prediction. The"
    " peak is the patterns' white, and clipped pixels are left out. The ideal display is seen through the same camera."
)


def compare(predicted: Tensor, measured: Tensor, usable: Tensor) -> float:
    """The PSNR of CONVENTION. All three are (*fine roi)."""
    predicted, measured, usable = F.avg_pool2d(torch.stack([predicted, measured, usable]), 2)
    errors = predicted.clamp(min=0).sqrt() - measured.clamp(min=0).sqrt()
    return -10 * math.log10(max(float(errors[usable == 1].square().mean()), 1e-10))


def write_results(
    calibration: Calibration,
    folder: BenchFolder,
    captures: Captures,
    held_out: list[str],
    pictures_of: Callable[[str], tuple[Tensor, ...]],
    cfg: CalibrateConfig,
    world: World,
) -> None:
    """Call on all ranks. `pictures_of` gives what the rig does for one pattern."""
    sources = ("the calibration in this folder",)
    outputs = claim_report(cfg.run_dir, sources, cfg, world, {cfg.run_dir / FILE: sources})
    ideal = Propagator(folder.setting.optics, world.device)

    def look_at(name: str) -> tuple[dict[str, float], list[Tensor]]:
        predicted, measured, usable = pictures_of(name)
        phase = torch.tensor(folder.setting.phases)[folder.levels(name)].to(world.device)
        plain = F.interpolate(ideal(unit_field(phase)).abs().square()[None, None].cpu(), scale_factor=2)[0]
        plain = exposed_like(measured[None], plain, usable[None])[0]
        scores = {"calibrated": compare(predicted, measured, usable), "ideal": compare(plain, measured, usable)}
        return scores, [measured, predicted, plain, usable] if name in held_out[:SHOWN] else []

    scores, pictures = zip(*world.map_items(look_at, held_out), strict=True)
    if not world.is_main:
        return

    calibration.write(cfg.run_dir / FILE, outputs.open)
    means = {model: fmean(row[model] for row in scores) for model in ("calibrated", "ideal")}
    found = findings(calibration)
    result = {
        "version": 1,
        "scores": means,
        "repeat_db": captures.repeat_db,
        "found": found,
        "conventions": CONVENTION,
        "items": [{"file": captures.files[name].name, **row} for name, row in zip(held_out, scores, strict=True)],
    }
    write_json(cfg.run_dir / "eval.json", result, outputs.open)
    table = _table(result, calibration)
    shown = list(zip(held_out, scores, pictures, strict=True))[:SHOWN]
    _draw(calibration, shown, table, cfg, outputs.open)

    print(f"{table}\n{cfg.run_dir / 'report.png'} shows more. Use it with `generate photo.jpg --bench {cfg.run_dir}`.")
    if abs(found["camera_gamma"] - 1) > 0.1:
        warn(
            "the captures seem gamma-encoded. That was allowed for, but with the camera's gamma at 1 it is more exact."
        )
    if means["calibrated"] < POOR_DB:
        warn(
            "the predictions are poor. Look for vibration, flicker, a filter that --aperture did not name, or a wrong"
            " --distance or --pitch. More --steps in a new --run-dir may help, and the live loop mends what is left."
        )


def findings(calibration: Calibration) -> dict[str, Any]:
    """Each fault, as a number or two."""
    bench = calibration.rig.bench
    camera = calibration.rig.camera
    light = bench.light()
    response = bench.response()
    power = light.source.abs().square()
    phase = bench.source_phase()

    taps = bench.crosstalk_taps().cpu()
    offsets = (torch.arange(taps.shape[1]) - taps.shape[1] // 2) / 2
    variance = (taps * offsets**2).sum(1) - (taps * offsets).sum(1) ** 2

    places = camera.places((3, 3)).cpu()
    down = places[:, 2, 1] - places[:, 0, 1]
    across = places[:, 1, 2] - places[:, 1, 0]
    black, white = camera.counts.tolist()
    return {
        "range_of_2_pi": float(response.max() - response.min()) / (2 * math.pi),
        "crosstalk_pixels": variance.clamp(min=0).sqrt().tolist(),
        "beam_at_the_edge": float(torch.cat([power[0], power[-1], power[:, 0], power[:, -1]]).mean() / _middle(power)),
        "aberration_rms_radians": float(phase.std()),
        "stray_power": float(light.stray.abs().square().mean()),
        "distance_cm": bench.optics.distance,
        "camera_magnification": camera.magnification,
        "camera_turn_degrees": math.degrees(math.atan2(down[1], down[0])),
        "camera_is_mirrored": bool(down[0] * across[1] < down[1] * across[0]),
        "camera_dark_counts": black + camera.dark.item() * (white - black),
        "camera_gamma": math.exp(camera.log_gamma.item()),
    }


def _middle(values: Tensor) -> Tensor:
    rows, columns = values.shape
    return values[rows // 3 : -rows // 3, columns // 3 : -columns // 3].mean()


def _table(result: Mapping[str, Any], calibration: Calibration) -> str:
    found = result["found"]
    repeat = "not measured" if result["repeat_db"] is None else f"{result['repeat_db']:.1f} dB"
    mirrored = ", mirrored" if found["camera_is_mirrored"] else ""
    rows = [
        ("held-out captures", f"{result['scores']['calibrated']:.1f} dB"),
        ("  uncalibrated", f"{result['scores']['ideal']:.1f} dB"),
        ("  repeated", repeat),
        ("phase range", f"{found['range_of_2_pi']:.1%} of 2 pi"),
        ("crosstalk y, x", "{:.2f}, {:.2f} px".format(*found["crosstalk_pixels"])),
        ("beam at the edge", f"{found['beam_at_the_edge']:.0%}"),
        ("aberration", f"{found['aberration_rms_radians']:.2f} rad rms"),
        ("stray light", f"{found['stray_power']:.1%}"),
        ("distance", f"{found['distance_cm']:.4g} cm"),
        ("  as stated", f"{calibration.setting.optics.distance:g} cm"),
        ("magnification", f"{found['camera_magnification']:.2f}"),
        ("camera's turn", f"{found['camera_turn_degrees']:.1f} deg{mirrored}"),
        ("its dark level", f"{found['camera_dark_counts']:.4g}"),
        ("its gamma", f"{found['camera_gamma']:.2f}"),
    ]
    return aligned(rows)


def _draw(calibration: Calibration, shown: list[Any], table: str, cfg: CalibrateConfig, open_file: Opener) -> None:
    bench = calibration.rig.bench
    light = bench.light()
    figure = new_figure(WIDTH, 6.4 + 2.7 * len(shown))
    grid = figure.subplots(2 + len(shown), 4, height_ratios=[3.2, 3.2] + [2.7] * len(shown))

    def show(axes: Any, title: str, values: Tensor, colours: str = "gray", **limits: float) -> Any:
        shrink = max(values.shape[1] // 800, 1)
        axes.set_title(title, size=10)
        axes.set_axis_off()
        return axes.imshow(F.avg_pool2d(values[None], shrink)[0].cpu().numpy(), cmap=colours, **limits)

    maps = {
        "beam: intensity": light.source.abs().square(),
        "aberration: radians, less tilt and defocus": bench.source_phase(),
        "stray light: amplitude": light.stray.abs(),
        "phase range: against its mean": light.depth,
    }
    for axes, (title, values) in zip(grid[0], maps.items(), strict=True):
        figure.colorbar(show(axes, title, values, "viridis"), ax=axes, location="bottom", shrink=0.8)
    _plot_panel(grid[1][0], grid[1][1], calibration)
    _plot_mapping(grid[1][2], calibration)
    grid[1][3].set_axis_off()
    grid[1][3].text(0, 1, table, family="monospace", size=9, va="top", linespacing=1.6, in_layout=False)

    for row, (name, scores, pictures) in zip(grid[2:], shown, strict=True):
        measured, predicted, plain, usable = (picture.clamp(min=0).sqrt() for picture in pictures)
        show(row[0], f"held-out capture {name}", measured, vmin=0, vmax=1)
        show(row[1], f"predicted, {scores['calibrated']:.1f} dB", predicted, vmin=0, vmax=1)
        show(row[2], "their difference, 10 times as strong", usable * (measured - predicted), vmin=-0.05, vmax=0.05)
        show(row[3], f"uncalibrated, {scores['ideal']:.1f} dB", plain, vmin=0, vmax=1)
    write_figure(cfg.run_dir / "report.png", figure, open_file)


def _plot_panel(response_axes: Any, crosstalk_axes: Any, calibration: Calibration) -> None:
    setting = calibration.setting
    bench = calibration.rig.bench
    style = "-" if len(setting.greys) == 256 else "."
    meant = torch.tensor(setting.phases)
    response_axes.plot(setting.greys, meant - (meant.min() + meant.max()) / 2, style, color="0.7", label="meant")
    response_axes.plot(setting.greys, bench.response().tolist(), style, label="found")
    response_axes.set(title="response", xlabel="grey", ylabel="radians")
    response_axes.legend()

    for taps, label in zip(bench.crosstalk_taps().tolist(), ("between rows", "between columns"), strict=True):
        crosstalk_axes.plot([(index - len(taps) // 2) / 2 for index in range(len(taps))], taps, "o-", label=label)
    crosstalk_axes.set(title="crosstalk", xlabel="pixels")
    crosstalk_axes.legend(fontsize=8, loc="upper left")


def _plot_mapping(axes: Any, calibration: Calibration) -> None:
    rows, columns = calibration.rig.camera.places((33, 33)).cpu().numpy()
    axes.plot(columns[:, ::4], rows[:, ::4], columns[::4].T, rows[::4].T, color="C0", linewidth=0.7)
    axes.plot(columns[0], rows[0], color="C3")
    axes.plot(columns[0, 0], rows[0, 0], "o", color="C3")
    height, width = calibration.frame_size
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    axes.set_title("the ROI in the frame; red is its top left", size=10)
