"""`./run bench [NAME ...]`: run benchmarks and print one table."""

import argparse
import importlib
import sys

import torch

from benchmarks.measure import machine
from common.config import Options
from common.errors import Failure
from common.runtime.devices import configure_torch

NAMES = (
    *("ddpm", "ddpm_size", "flow", "gifs", "gifs_scans", "gifs_size", "gvs", "holo", "holo_bench", "holo_network"),
    *("inr", "latent", "demos", "growth", "presets", "runtime", "scale", "soak"),
)


def main() -> None:
    """Run the benchmarks that the command line names, else all."""
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(NAMES)
    if unknown:
        parser.error(f"no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    device = torch.device("cuda:0" if arguments.device == "cuda" else "cpu")
    configure_torch(Options(), device, local_ranks=1)  # as the scripts do, and for the baselines too

    print(f"{machine(device)}\n\n| Benchmark | Measured | Baseline | Ratio |\n|---|---|---|---|", flush=True)
    unfinished = []
    for name in arguments.names or NAMES:
        try:
            for row in importlib.import_module(f"benchmarks.{name}").run(device):
                print(f"| {' | '.join(row)} |", flush=True)
        except (Failure, ImportError) as error:  # a peer that does not load should not cost the other benchmarks
            unfinished.append(f"error: {name} did not finish: {error}")
    sys.exit("\n".join(unfinished) or 0)


if __name__ == "__main__":
    main()
