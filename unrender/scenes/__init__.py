"""The commands for scene programs: infer, compile, sample and evaluate."""
