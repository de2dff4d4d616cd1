"""The application: command line, result files, figures, simulated worlds and scoring."""

__version__ = "0.1.0"
