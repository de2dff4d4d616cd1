"""Exact inference for discrete models."""
