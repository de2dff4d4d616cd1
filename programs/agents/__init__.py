"""Generative models of video: entities that choose latent actions, and the pictures they make."""
