"""Training guides and parameters."""
