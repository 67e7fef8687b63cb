"""The scripts that the conformance suite checks. A script joins with one line here; `./run conform` needs none.

The suite itself asks only for a preset named `smoke`. The other fields let it ask more of the project's own scripts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.jobs import ROOT
from tests.samples import write_classes, write_meshes, write_photos, write_street_scenes, write_words


@dataclass(frozen=True)
class Script:
    file: str
    preset: str = "smoke"
    scoring: str = ""  # flags that keep `evaluate` short
    shard: bool = False  # every run gets --shard
    is_copy: bool = False  # a user's, of which nothing below is known

    write_data: Callable = field(default=write_photos, repr=False)  # (folder, seed=) fills a --data-dir
    # Its other commands that use a model: the words, and an input's file name, or the command whose output it reads.
    commands: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    two_validation_items: str = "--val-images 2"  # flags
    later_stage: str = ""  # flags that make a run start with its second stage
    heavy_operation: str = "convolution"  # which mixed precision must run in bf16
    has_loader: bool = True  # whether --workers starts processes
    holds_out_whole_photos: bool = False  # which are slow to score
    has_pictures: bool = True  # previews, and a report.png
    # Whether its gradient jumps when rounding moves an input of ReLU, abs or max across the kink. Two runs that differ
    # by rounding then part for good, so only single steps from the same weights can be compared.
    kinked: bool = False

    def __str__(self):
        return f"{self.path.stem}-{self.preset}".removesuffix("-smoke") + "-sharded" * self.shard

    @property
    def path(self):
        return ROOT / self.file  # which may be absolute


TEMPLATE = Script("examples/train_template.py", write_data=write_classes, two_validation_items="", has_pictures=False)
DDPM = Script(
    "train_ddpm.py",
    scoring="--count 20 --sample-steps 4 --bound-steps 3",
    commands=(("sample --count 2 --sample-steps 2", ""), ("export", "")),
)
HOLO = Script(
    "train_holo.py",
    scoring="--iterations 5",
    commands=(("generate", "photo.png"), ("reconstruct", "generate"), ("export", "")),
)
COMBINER = Script(
    "run_inr_compress.py",
    scoring="--fit-steps 5 --refine-steps 0 --count 4 --avif-speed 10",
    heavy_operation="bmm",
    has_loader=False,
    holds_out_whole_photos=True,
    commands=(("encode --fit-steps 5 --refine-steps 0", "photo.png"), ("decode", "encode")),
)
LATENT = Script(
    "examples/train_photo_codec.py",
    scoring="--effort fast --beam 2 --count 4 --avif-speed 10",
    holds_out_whole_photos=True,
    kinked=True,
)
GIFS = Script(
    "train_gifs.py",
    scoring="--resolution 24 --score-samples 2000",
    write_data=write_meshes,
    commands=(("generate --resolution 16", "scan.xyz"), ("export", "")),
    two_validation_items="--n-val 2",
    heavy_operation="addmm",
    kinked=True,
)
GVS = Script(
    "train_gvs.py",
    scoring="--features none",
    write_data=write_street_scenes,
    commands=(("render --frames 1", "map.png"), ("export", "")),
    two_validation_items="--val-scenes 2",
    later_stage="--sun-steps 0",
    kinked=True,
)
SCRIPTS = [DDPM, HOLO, COMBINER, LATENT, GIFS, GVS]

# A script's other networks go through the same loop, so they take only the tests marked each_script.
OTHER_NETWORKS = [
    replace(GIFS, preset="grid-smoke", heavy_operation="convolution"),
    replace(GIFS, preset="scans-smoke"),
    replace(HOLO, preset="any-display-smoke"),
    replace(GVS, preset="spade-smoke"),
    replace(GVS, preset="drives-smoke"),
    replace(LATENT, preset="context-smoke"),
    replace(LATENT, preset="tuned-smoke"),
    replace(COMBINER, preset="recombiner-smoke", heavy_operation="convolution"),
]

GPT = Script(
    "examples/train_gpt.py",
    write_data=write_words,
    two_validation_items="--val-windows 2",
    heavy_operation="mm",
    has_pictures=False,
)
FLOW = Script(
    "examples/train_flow.py",
    scoring="--count 20",
    commands=(("sample --count 2", ""), ("export", "")),
    heavy_operation="addmm",
)
# They take the same tests as the other networks, and those of RARELY_SHARDED only with --all.
LARGE_MODELS = [GPT, replace(GPT, shard=True), FLOW]
RARELY_SHARDED = [replace(script, shard=True) for script in (TEMPLATE, DDPM, FLOW, HOLO, GIFS, GVS)]
