"""Inference for scenes: a pilot finds the objects, and tempered SMC samples round what it found."""
