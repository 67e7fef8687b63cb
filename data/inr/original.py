"""The flags and the two config files of github.com/cambridge-mlg/combiner, in our terms."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common.config import convert
from common.errors import InputError, warn

SHORT_FLAGS = {"-c": "--config", "--config_path": "--config", "--config-path": "--config", "-p": "--port-offset"}
TRAINING = {  # None: it has no meaning once the weights are whitened, so it is ignored with a warning
    "dim_emb": "features", "dim_hid": "hidden", "num_layers": "layers", "w0": "w0", "c": "c", "weight_kl": "beta",
    "init_std_scale": "spread", "train_dir": "data_dir", "num_training": "global_batch", "num_iters": "update_every",
    "std_init": None, "learning_rate": None,
}  # fmt: skip
ENCODING = {
    "num_iters": "fit_steps", "beta_adjust_interval": "adjust_every", "adjust_beta_coef": "adjust_most",
    "buffer_range": "slack", "num_test": "count", "seed_rec": "candidate_seed", "kl2_budget": "block_bits",
    "max_group_size": "block_size", "learning_rate": None,
}  # fmt: skip


def long_flags(argv: Sequence[str]) -> list[str]:
    return [
        SHORT_FLAGS.get(name, name) + equals + value for name, equals, value in (word.partition("=") for word in argv)
    ]


def translate(
    command: str, kodak: Mapping[str, Any], layer: Mapping[str, Any], settled: Mapping[str, Any]
) -> dict[str, Any]:
    """Rewrite one source's settings. `kodak` is the preset that has what the original does not let a config change."""
    ours = dict(layer)
    if "dim_emb" in ours and "num_epoch" in ours:
        return _config_file(command, kodak, ours)
    if (dataset := ours.pop("dataset", "kodak")) not in ("kodak", "cifar"):
        raise InputError(f"--dataset must be kodak or cifar, not {dataset!r}")
    if dataset == "cifar":
        for key in settled.keys() & {"run_dir", "output"} - ours.keys():
            ours[key] = str(settled[key]).replace("_kodak_", "_cifar_")
        if "inputs" not in ours and command == "decode" and settled.get("inputs"):
            ours["inputs"] = ours["output"]
        if command == "train":
            ours |= {"tile": (32, 32), "pixel_share": 1, "micro_batch": 64} | ours
    return ours


def _config_file(command: str, kodak: Mapping[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    def number(key: str, kind: type = int) -> Any:
        return convert(old.get(key), kind, key)

    if (number("dim_in"), number("dim_out")) != (2, 3):
        raise InputError("dim_in must be 2 and dim_out 3: this codec is for RGB images")
    if (command == "train") == ("test_dir" in old):
        needed = "encode, evaluate or decode" if command == "train" else "train; the posterior's file is for the others"
        raise InputError(f"this config of COMBINER's is for the command {needed}")
    # Both files name the run as the original does, so the second finds what the first trained.
    sizes = map(number, ("num_layers", "dim_emb", "dim_hid"))
    name = "kodak_num{}_emd{}_lat{}_beta{}".format(*sizes, number("weight_kl", float))
    if command == "train":
        epoch, keys = number("num_iters"), TRAINING
        ours = {**kodak, "steps": (number("num_epoch") + 1) * epoch}  # its first epoch is twice as long
        ours["save_every"] = ours["eval_every"] = number("save_interval") * epoch
    elif command == "decode":
        keys, ours = {}, {"inputs": [f"save_{name}"], "output": f"save_{name}"}
    else:
        keys, ours = ENCODING, {"effort": "paper", "output": f"save_{name}"}
        ours |= {"inputs": [old["test_dir"]]} if command == "encode" else {"data_dir": old["test_dir"]}
    known = {*TRAINING, *ENCODING, "dim_in", "dim_out", "num_epoch", "save_interval", "test_dir"}
    for key, value in old.items():
        if key in keys and keys[key] is None:
            warn(f"{key} is ignored: it is in raw weight units, and the weights here are whitened")
        elif key in keys or key not in known:  # an unknown one is one of ours, or is reported with the others
            ours[keys.get(key) or key] = value
    return {"run_dir": Path(f"log_{name}")} | ours
