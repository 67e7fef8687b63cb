"""Files to tensors and back."""

import pipelines.moved  # noqa: F401 (keeps released import paths working; it imports nothing of ours)
