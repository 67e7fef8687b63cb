"""A real bench: the patterns that it shows, the checks on its camera's frames, the fit, and holograms made for it."""
