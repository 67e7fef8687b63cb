"""The three networks by their names in --encoder: the paper's `grid`, and our own `nearest` and `scan`."""

from typing import Any

from models.gifs.grid_net import GridArchitecture, GridNet
from models.gifs.nearest_net import NearestArchitecture, NearestNet
from models.gifs.network import PairNet
from models.gifs.scan_net import ScanArchitecture, ScanNet

Architecture = GridArchitecture | NearestArchitecture | ScanArchitecture
ARCHITECTURES: dict[str, Any] = {"grid": GridArchitecture, "nearest": NearestArchitecture, "scan": ScanArchitecture}
NETWORKS: dict[str, Any] = {"grid": GridNet, "nearest": NearestNet, "scan": ScanNet}


def encoder_of(arch: Architecture) -> str:
    """The architecture's kind, as --encoder names it."""
    return next((name for name, kind in ARCHITECTURES.items() if isinstance(arch, kind)), "nearest")


def make_network(arch: Architecture) -> PairNet:
    """The network of that kind, untrained."""
    return NETWORKS[encoder_of(arch)](arch)
