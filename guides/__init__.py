"""Networks that turn pixels into proposals."""
