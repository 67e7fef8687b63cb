"""Using a trained model, a sub-package per method: load, apply, evaluate, report and export."""
