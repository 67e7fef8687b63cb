"""Networks and maths, a sub-package per method. No file I/O."""

import pipelines.moved  # noqa: F401 (keeps released import paths working; it imports nothing of ours)
