"""Networks and maths, a sub-package per method. No file I/O."""
