"""One particle engine, and the training that feeds it."""

from inference.api import exact, importance, score_resample, smc
from inference.diagnostics.posterior import Posterior
from inference.diagnostics.sbc import sbc
from inference.learning.compilation import compile
from inference.learning.svi import svi

__all__ = ["Posterior", "compile", "exact", "importance", "sbc", "score_resample", "smc", "svi"]
