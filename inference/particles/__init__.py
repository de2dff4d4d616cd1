"""The one particle loop, its tempering and its resampling schemes."""
