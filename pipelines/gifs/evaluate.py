"""The `evaluate` command: score meshes against the truth, and write eval.json and report.png."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import counted
from common.journal import journal
from common.world import World
from models.gifs.scores import score_cloud, score_mesh
from models.gifs.topology import oriented, welded
from pipelines.gifs.apply import chosen_shapes, each_shape, mesh_of
from pipelines.gifs.model import open_model
from pipelines.gifs.options import EvaluateConfig
from pipelines.gifs.preview import draw_cloud, draw_mesh
from pipelines.gifs.report import SHOWN, picture_rows, score_table, summary
from pipelines.loading import Parts
from pipelines.report import claim_report, loss_plots, write_report


def write_scores(cfg: EvaluateConfig, world: World, parts: Parts) -> None:
    """Score meshes against the truth, beside the input cloud and the floor that sampling sets."""
    model = open_model(cfg, world, parts)
    shapes, data = chosen_shapes(cfg, model, world)
    output = cfg.output or model.run_dir or Path()
    sources = (model.run_dir or model.path, data.data_dir or "the made-up shapes", cfg.split or "test")
    outputs = claim_report(output, sources, cfg, world)
    world.print(f"{counted(len(shapes), 'shape')} by {model.origin}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    def score_shape(index: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The shape's entry in eval.json, and its pictures for the report."""
        truth, _ = shapes[index].mesh()
        cloud = shapes[index].cloud(data.num_points)
        extraction = cfg.extraction(model.net, cloud)
        mesh = mesh_of(model.net, cloud, extraction, world)
        item = {
            "shape": shapes[index].name,
            "extraction": asdict(extraction),
            "mesh": score_mesh(mesh, truth, cfg.score_samples, cfg.seed),
            "input cloud": score_cloud(cloud, truth, cfg.score_samples, cfg.seed),
            "floor": score_mesh(truth, truth, cfg.score_samples, cfg.seed),
        }
        if index >= SHOWN:
            return item, {}
        wound = oriented(welded(truth))  # few files wind their triangles one way
        return item, {"input cloud": draw_cloud(cloud), "mesh": draw_mesh(mesh), "truth": draw_mesh(wound)}

    with journal(output, cfg, world, model.net.state_dict(), [(shape, shape.source) for shape in shapes]) as once:
        items, panels = zip(*each_shape(once(score_shape), len(shapes), world), strict=True)
    if not world.is_main:
        return

    result = {
        "version": 1,
        "weights": model.origin,
        "settings": {"input_points": data.num_points, "samples": cfg.score_samples, "seed": cfg.seed},
        **summary(items),
        "items": items,
    }
    rows = picture_rows(panels[:SHOWN], items)
    plots = loss_plots(model.run_dir)
    write_report(outputs, output, result, score_table(result), rows, plots, model.origin, "antialiased")
