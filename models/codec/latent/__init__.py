"""The latent codec: coded latents under shared networks."""
