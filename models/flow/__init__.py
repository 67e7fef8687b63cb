"""Flow matching with a plain transformer, after Li and He's JiT (arXiv 2511.13720)."""
