"""The context codec: the latent codec, with every coefficient predicted from those sent before it."""
