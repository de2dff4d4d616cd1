"""One particle engine, and the training that feeds it."""

from inference.api import exact, fit, importance, score_resample, smc
from inference.comparison import compare
from inference.diagnostics.posterior import Posterior
from inference.diagnostics.sbc import sbc
from inference.learning.compilation import compile
from inference.learning.parameters import load_params, save_params
from inference.learning.svi import svi

__all__ = [
    "Posterior",
    "compare",
    "compile",
    "exact",
    "fit",
    "importance",
    "load_params",
    "save_params",
    "sbc",
    "score_resample",
    "smc",
    "svi",
]
