"""What the other commands of the codec scripts are made of: each one's flags, and the function that does its work."""

from pipelines.inr.decode import write_decoded
from pipelines.inr.encode import write_encoded
from pipelines.inr.evaluate import write_scores
from pipelines.inr.options import DecodeConfig, EncodeConfig, EvaluateConfig
from pipelines.inr.original import old_flags
from pipelines.inr.two_scripts import PHOTO_CODEC_FLAGS

__all__ = [
    "PHOTO_CODEC_FLAGS",
    "DecodeConfig",
    "EncodeConfig",
    "EvaluateConfig",
    "old_flags",
    "write_decoded",
    "write_encoded",
    "write_scores",
]
