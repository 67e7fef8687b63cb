"""The flags and the two config files of github.com/cambridge-mlg/combiner, in our terms."""

from functools import partial
from pathlib import Path
from typing import Any

from common.config import convert
from common.errors import InputError, warn
from common.old_flags import OldFlags, Settings
from pipelines.inr.two_scripts import settings_for

# The flags of all its scripts. None: ignored, with a warning.
SHARED_FLAGS = {"-c": "config", "config_path": "config", "dataset": "dataset", "-p": None, "port_offset": None}

# The keys of its prior's config file. None: it has no meaning once the weights are whitened.
TRAINING = {
    "dim_emb": "features",
    "dim_hid": "hidden",
    "num_layers": "layers",
    "w0": "w0",
    "c": "c",
    "weight_kl": "beta",
    "init_std_scale": "spread",
    "train_dir": "data_dir",
    "num_training": "global_batch",
    "num_iters": "update_every",
    "std_init": None,
    "learning_rate": None,
}

# The keys of its posterior's config file.
ENCODING = {
    "num_iters": "fit_steps",
    "beta_adjust_interval": "adjust_every",
    "adjust_beta_coef": "adjust_most",
    "buffer_range": "slack",
    "num_test": "count",
    "seed_rec": "candidate_seed",
    "kl2_budget": "block_bits",
    "max_group_size": "block_size",
    "learning_rate": None,
}


def old_flags(kodak: Settings) -> dict[str, OldFlags]:
    """Each command's old flags. `kodak` is the script's preset with all that the original's config files cannot set."""

    def for_training(settings: Settings, earlier: Settings) -> Settings:
        return settings_for("combiner", translate("train", kodak, settings, earlier), earlier)

    return {
        "train": OldFlags({**SHARED_FLAGS, "model": "model", "model_resume": None, "epoch_start": None}, for_training),
        "encode": OldFlags(SHARED_FLAGS, partial(translate, "encode", kodak)),
        "decode": OldFlags(SHARED_FLAGS, partial(translate, "decode", kodak)),
        "evaluate": OldFlags(SHARED_FLAGS, partial(translate, "evaluate", kodak)),
    }


def translate(command: str, kodak: Settings, settings: Settings, earlier: Settings) -> dict[str, Any]:
    """Rewrite those settings of one source that need more than another name."""
    ours = dict(settings)
    if "dim_emb" in ours and "num_epoch" in ours:
        return _config_file(command, kodak, ours)

    dataset = ours.pop("dataset", "kodak")
    if dataset not in ("kodak", "cifar"):
        raise InputError(f"--dataset must be kodak or cifar, not {dataset!r}")
    if dataset == "cifar":  # its config file came first, and named the folders after the default
        for key in ("run_dir", "output"):
            if key in earlier:
                ours.setdefault(key, str(earlier[key]).replace("_kodak_", "_cifar_"))
        if command == "decode" and earlier.get("inputs") and "inputs" not in ours:
            ours["inputs"] = ours["output"]
        if command == "train":
            ours = {"tile": (32, 32), "pixel_share": 1, "micro_batch": 64} | ours
    return ours


def _config_file(command: str, kodak: Settings, old: dict[str, Any]) -> dict[str, Any]:
    def number(key: str, kind: type = int) -> Any:
        return convert(old.get(key), kind, key)

    if (number("dim_in"), number("dim_out")) != (2, 3):
        raise InputError("dim_in must be 2 and dim_out 3: this codec is for RGB images")
    is_for_training = "test_dir" not in old
    if is_for_training != (command == "train"):
        needed = "encode, evaluate or decode" if command == "train" else "train; the posterior's file is for the others"
        raise InputError(f"this config of COMBINER's is for the command {needed}")

    # Both files name the run as the original does, so the second finds what the first trained.
    name = f"kodak_num{number('num_layers')}_emd{number('dim_emb')}_lat{number('dim_hid')}"
    name += f"_beta{number('weight_kl', float)}"
    ours: dict[str, Any] = {"run_dir": Path(f"log_{name}")}
    if command == "train":
        keys = TRAINING
        epoch = number("num_iters")
        ours |= kodak
        ours["steps"] = (number("num_epoch") + 1) * epoch  # its first epoch is twice as long
        ours["save_every"] = number("save_interval") * epoch
        ours["eval_every"] = ours["save_every"]
    elif command == "decode":
        keys = {}
        ours |= {"inputs": [f"save_{name}"], "output": f"save_{name}"}
    else:
        keys = ENCODING
        ours |= {"effort": "paper", "output": f"save_{name}"}
        ours |= {"inputs": [old["test_dir"]]} if command == "encode" else {"data_dir": old["test_dir"]}

    known = {*TRAINING, *ENCODING, "dim_in", "dim_out", "num_epoch", "save_interval", "test_dir"}
    for key, value in old.items():
        if key in keys and keys[key] is None:
            warn(f"{key} is ignored: it is in raw weight units, and the weights here are whitened")
        elif key in keys or key not in known:  # an unknown one is one of ours, or is reported with the others
            ours[keys.get(key) or key] = value
    return ours
