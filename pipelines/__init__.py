"""Using trained models: a sub-package for each method, whose `load` is the method's Python API."""

import pipelines.moved  # noqa: F401 (keeps released import paths working)
