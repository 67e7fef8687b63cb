"""Released import paths whose code has moved. Importing this file makes them work; `data` and `models` do so."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A released module: the modules that now hold its names. "old=module:new" is a name that has changed too.
MOVED = {
    "data.ddpm": [],
    "data.ddpm.evaluation": ["pipelines.ddpm.scoring"],
    "data.ddpm.features": ["pipelines.ddpm.features"],
    "data.ddpm.model_files": [
        "pipelines.ddpm.checkpoint",
        "pipelines.ddpm.export",
        "model_facts=pipelines.ddpm.checkpoint:model_metadata",
    ],
    "data.ddpm.report": ["pipelines.ddpm.report"],
    "models.ddpm.judges": ["models.ddpm.feature_nets"],
    "train_ddpm": [
        "pipelines.ddpm.options",
        "pipelines.ddpm.checkpoint",
        "pipelines.ddpm.apply",
        "pipelines.ddpm.modes",
        "USING=pipelines.ddpm.original:SHARED_FLAGS",
    ],
}


def _moved_names(old_module: str) -> dict[str, Any]:
    """The public names of all the modules that it moved to."""
    names = {}
    for entry in MOVED[old_module]:
        old_name, _, place = entry.rpartition("=")
        module_name, _, new_name = place.partition(":")
        module = importlib.import_module(module_name)
        if old_name:
            names[old_name] = getattr(module, new_name)
        else:
            names |= {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return names


def _add_moved_names(module: ModuleType) -> None:
    """For a module that still exists. Its moved names are looked up late, because their new homes may import it."""

    def look_up(name: str) -> Any:
        names = {} if name.startswith("_") else _moved_names(module.__name__)
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return names[name]

    vars(module)["__getattr__"] = look_up


class _GoneLoader(Loader):
    """Makes a module whose file is gone."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_moved_names(module.__name__))


class _RemainingLoader(Loader):
    """Loads a module that some names have left."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader  # tracebacks and `inspect` ask it for the source
        _add_moved_names(module)
        self.loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)  # `python -m` asks for the code without loading the module


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:  # a folder with no __init__.py has no loader
            spec.loader = _RemainingLoader(spec.loader)
            return spec
        if "." not in name:  # a script is never gone; another finder may know where it is
            return None
        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, _GoneLoader(), is_package=is_package)


sys.meta_path.insert(0, _Finder())
for _name in MOVED.keys() & sys.modules.keys():  # a script that is being imported, and so brought this file in
    _add_moved_names(sys.modules[_name])
