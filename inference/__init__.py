"""One particle engine, and the training that feeds it."""

from inference.api import exact, importance, score_resample, smc
from inference.compilation import compile
from inference.posterior import Posterior
from inference.ranking import sbc
from inference.variational import svi

__all__ = ["Posterior", "compile", "exact", "importance", "sbc", "score_resample", "smc", "svi"]
