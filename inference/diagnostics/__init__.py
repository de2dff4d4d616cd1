"""The posterior, and the ways to check it."""
