"""Generative models in Pyro."""
