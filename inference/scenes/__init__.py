"""Inference for scenes: a search warms each run up, and compiled local moves then sample it."""
