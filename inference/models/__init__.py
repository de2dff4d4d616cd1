"""Sequential Monte Carlo for plain Pyro models and for sequences."""
