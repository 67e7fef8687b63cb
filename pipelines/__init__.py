"""Using trained models: a sub-package for each method, whose `load` is the method's Python API."""
