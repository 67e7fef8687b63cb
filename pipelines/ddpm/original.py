"""Other spellings of our flags, most of them KimRass/DDPM's. One that maps to None is ignored, with a warning."""

from collections.abc import Mapping

SHARED_FLAGS = {
    "run_dir": "checkpoint",
    "img_size": "image_size",
    "steps": "sample_steps",
}

OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": {
        "save_dir": "run_dir",
        "n_epochs": "epochs",
        "batch_size_per_gpu": "batch_per_rank",
        "batch_size": "batch_per_rank",
        "num_workers": "workers",
        "n_cpus": "workers",
        "n_warmup_steps": "warmup_steps",
        "img_size": "image_size",
        "port": None,
        "rank": None,
    },
    "sample": {
        **SHARED_FLAGS,
        "model_params": "checkpoint",
        "n_points": "points",
        "n_rows": "rows",
    },
    "evaluate": {
        **SHARED_FLAGS,
        "ckpt_path": "checkpoint",
        "real_data_dir": "data_dir",
        "n_eval_imgs": "count",
        "gen_data_dir": None,
        "n_cpus": None,
        "padding": None,
        "n_cells": None,
    },
    "export": {
        "run_dir": "checkpoint",
        "img_size": "image_size",
    },
}
