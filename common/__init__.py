"""What every script would write identically. It knows no method and runs no loop. docs/common.md is its manual.

A script needs only the names here. The other modules in this folder are their parts, and runtime/ is the machinery.
"""

from common.config import RunConfig, option
from common.errors import InputError, warn
from common.evaluation import EvaluateConfig
from common.launch import run_command
from common.loader import Batch, Draw
from common.run import Run
from common.seeding import generator, generators, rand, randn
from common.world import World

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Draw",
    "EvaluateConfig",
    "InputError",
    "Run",
    "RunConfig",
    "World",
    "generator",
    "generators",
    "option",
    "rand",
    "randn",
    "run_command",
    "warn",
]
