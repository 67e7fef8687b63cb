"""The photo codec, which is Quintet's own and from no paper: the latent model, and its larger form with a context."""
