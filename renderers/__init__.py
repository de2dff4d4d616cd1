"""Pixels: reading an image, and drawing one from objects."""
