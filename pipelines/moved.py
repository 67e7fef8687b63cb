"""Released names whose code has moved or has another name. Importing this file makes them work; our packages do so."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# For each module, the names that it no longer defines. An entry is one of:
#
#   "module"                   all public names of that module
#   "old=module:new"           one name, which has changed too
#   "old=module:new(a, b)"     a function whose parameters were called a and b
#   "Class.old=new"            an attribute of a class that this module defines
MOVED = {
    "data.pretrained": ["pipelines.pretrained"],
    "data.text_lines": ["unquoted=pipelines.retired:unquoted"],
    "data.report": ["pipelines.figures"],
    "data.image_sets": ["ImageData.facts=metadata"],
    # Compression
    "data.inr.coding": ["pipelines.inr.apply"],
    "data.inr.crops": ["pipelines.inr.crops"],
    "data.inr.folders": ["pipelines.inr.folders", "MARK=pipelines.inr.folders:SIGNATURE"],
    "data.inr.original": [
        "pipelines.inr.original",
        "translate=pipelines.inr.original:translate(command, kodak, layer, settled)",
        "SHORT_FLAGS=pipelines.retired:INR_SHORT_FLAGS",
        "long_flags=pipelines.retired:inr_long_flags",
    ],
    "data.inr.other_codecs": ["pipelines.inr.other_codecs"],
    "data.inr.pictures": ["Tiles.facts=metadata"],
    "data.inr.priors": ["pipelines.inr.checkpoint", "prior_of=pipelines.inr.checkpoint:prior_of(config, facts)"],
    "data.inr.report": ["pipelines.inr.report"],
    "data.inr.validation": ["pipelines.inr.validation"],
    "models.inr.prior": ["Prior.turns=is_transposed"],
    "run_inr_compress": [
        "pipelines.inr.options",
        "pipelines.inr.apply",
        "pipelines.inr.encode",
        "ANY=pipelines.inr.original:SHARED_FLAGS",
        "COMBINER_ONLY=pipelines.retired:INR_COMBINER_ONLY",
        "NOT_FOR=pipelines.retired:INR_NOT_FOR",
        "ONLY_FOR=pipelines.retired:INR_ONLY_FOR",
        "over_ranks=run_inr_compress:sum_over_ranks",
        "with_latent_defaults=run_inr_compress:latent_defaults(layer, settled)",
    ],
    # DDPM
    "data.ddpm": [],
    "data.ddpm.evaluation": ["pipelines.ddpm.scoring"],
    "data.ddpm.features": ["pipelines.ddpm.features", "real_features=pipelines.retired:ddpm_real_features"],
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
    # GIFS
    "data.gifs.dataset": ["Data=pipelines.gifs.options:Data"],
    "data.gifs.model_files": ["pipelines.gifs.checkpoint", "model_facts=pipelines.gifs.checkpoint:model_metadata"],
    "data.gifs.original": ["pipelines.gifs.original", "translate=pipelines.gifs.original:translate(layer, _settled)"],
    "data.gifs.preview": ["pipelines.gifs.preview"],
    "data.gifs.report": ["pipelines.gifs.report"],
    "data.gifs.scans": [
        "pipelines.gifs.generate",
        "MARK=pipelines.gifs.generate:SIGNATURE",
        "STRAY=pipelines.retired:GIFS_STRAY",
        "check_outputs=pipelines.retired:gifs_check_outputs",
    ],
    "models.gifs.surface": ["models.surface"],
    "train_gifs": [
        "pipelines.gifs.options",
        "pipelines.gifs.original",
        "pipelines.gifs.checkpoint",
        "pipelines.gifs.apply",
    ],
    # GVS
    "data.gvs.dataset": ["Data=pipelines.gvs.options:Data"],
    "data.gvs.evaluation": [
        "pipelines.gvs.scoring",
        "outcomes=pipelines.gvs.scoring:outcomes(net, paints, scenes, reader, world, baselines, judge)",
        "summary=pipelines.gvs.scoring:summary(results, judge_name)",
    ],
    "data.gvs.flights": ["data.gvs.layouts", "pipelines.gvs.render", "write_flight=pipelines.gvs.render:write_frames"],
    "data.gvs.model_files": ["pipelines.gvs.checkpoint", "model_facts=pipelines.gvs.checkpoint:model_metadata"],
    "data.gvs.original": ["pipelines.gvs.original", "translate=pipelines.gvs.original:translate(layer, settled)"],
    "data.gvs.pretrained": ["pipelines.gvs.features"],
    "data.gvs.report": ["pipelines.gvs.report"],
    "train_gvs": [
        "pipelines.gvs.options",
        "pipelines.gvs.original",
        "pipelines.gvs.checkpoint",
        "learning_rate=pipelines.retired:gvs_learning_rate",
        "shares=train_gvs:accumulate",
    ],
    # Holograms
    "data.holo.display": ["pipelines.holo.display"],
    "data.holo.model_files": ["pipelines.holo.checkpoint", "model_facts=pipelines.holo.checkpoint:model_metadata"],
    "data.holo.original": [
        "pipelines.holo.original",
        "data.holo.data_file",
        "translate=pipelines.holo.original:translate(layer, settled)",
    ],
    "data.holo.photos": ["Photos.facts=metadata", "DIV2K=data.sources:DIV2K"],
    "data.holo.report": ["pipelines.holo.report"],
    "pipelines.holo.display": ["Display.settled=optics_settings"],
    "train_holo": [
        "pipelines.holo.options",
        "pipelines.holo.apply",
        "Method=pipelines.holo.options:MethodName",
        "Schedule=pipelines.retired:HoloSchedule",
        "TRANSLATED=pipelines.holo.original:TRANSLATED",
    ],
}


def _moved_names(old_module: str) -> dict[str, Any]:
    """All that the table gives to this module, by its old name."""
    names: dict[str, Any] = {}
    for entry in MOVED[old_module]:
        old_name, _, place = entry.rpartition("=")
        if "." in old_name:
            continue
        place, _, old_parameters = place.removesuffix(")").partition("(")
        module_name, _, new_name = place.partition(":")
        module = importlib.import_module(module_name)
        if not old_name:
            names |= {name: value for name, value in vars(module).items() if not name.startswith("_")}
        elif old_parameters:
            names[old_name] = _with_parameters(getattr(module, new_name), old_parameters.split(", "))
        else:
            names[old_name] = getattr(module, new_name)
    return names


def _with_parameters(function: Callable[..., Any], old_names: list[str]) -> Callable[..., Any]:
    """`function`, with its first parameters under their old names."""
    signature = inspect.signature(function)
    new_name_of = dict(zip(old_names, signature.parameters, strict=False))
    old_name_of = {new: old for old, new in new_name_of.items()}

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_name_of.get(name, name): value for name, value in kwargs.items()})

    parameters = [one.replace(name=old_name_of.get(name, name)) for name, one in signature.parameters.items()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call


def _add_moved_names(module: ModuleType) -> None:
    """For a module that still exists. Its moved names are looked up late, because their new homes may import it."""

    def look_up(name: str) -> Any:
        names = {} if name.startswith("_") else _moved_names(module.__name__)
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return names[name]

    vars(module)["__getattr__"] = look_up


def _add_old_attributes(module: ModuleType) -> None:
    for entry in MOVED[module.__name__]:
        old_name, _, new_name = entry.rpartition("=")
        if "." in old_name:
            class_name, _, attribute = old_name.partition(".")
            owner = getattr(module, class_name)
            setattr(owner, attribute, inspect.getattr_static(owner, new_name))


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
        self.loader.exec_module(module)
        _add_moved_names(module)
        _add_old_attributes(module)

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
