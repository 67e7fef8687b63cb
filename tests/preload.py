"""What the tests' fork server imports, so that hundreds of jobs need not. One that starts afresh shares nothing."""

import importlib
import io
import pkgutil

import common
import data
import models
import pipelines

for name in ("torch._dynamo", "torchvision.transforms", "trimesh", "igl", "imageio.v3", "safetensors.numpy"):
    importlib.import_module(name)
for package in (common, data, models, pipelines):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)

# The first figure loads the fonts and the PNG writer.
figure = importlib.import_module("matplotlib.figure").Figure()
figure.add_subplot().set_title("warm")
figure.savefig(io.BytesIO(), format="png")
importlib.import_module("PIL.Image").init()
