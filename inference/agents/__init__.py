"""Learning the agent model from tracks, and reading agency, goals and actions from new ones."""
