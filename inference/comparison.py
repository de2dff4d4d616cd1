"""Which program explains an observation best, by its evidence.

inference.compare({"round": round_stars, "oval": oval_stars}, "field.fits", seed=0)
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from inference.api import smc
from inference.diagnostics.posterior import Posterior

if TYPE_CHECKING:
    import pandas


def compare(
    programs: Mapping[str, Any], observation: Any = None, **options: Any
) -> "pandas.DataFrame":
    """A row for each program, the best first.

    Args:
        programs: By name, each a program or its posterior for this observation.
        options: For :func:`inference.smc`, which is run on each program.

    Returns:
        ``log_evidence`` and its Monte Carlo ``sd``; its ``difference`` from the best, and
        ``difference_sd``; the program's ``probability``, if all were equally likely before; whether
        it ``converged``; and for scenes, whether it ``fits``, and the ``objects`` in ``best()``.
    """
    import pandas

    if not isinstance(programs, Mapping) or not programs:
        raise ValueError('compare takes programs by name, as in {"round": one, "oval": another}')
    posteriors: dict[str, Any] = {}
    for name, each in programs.items():
        found = each if isinstance(each, Posterior) else smc(each, observation, **options)
        if not isinstance(found, Posterior):
            raise ValueError("compare takes one image, not a list or a stack")
        first = next(iter(posteriors), name)
        posteriors[name] = found
        if not _same_data(posteriors[first], found):
            raise ValueError(
                f"{first!r} and {name!r} do not see the same data, so their evidence cannot be "
                "compared. Scenes must agree in their size, channels, mask and units."
            )
    table = pandas.DataFrame(map(_row, posteriors.values()), pandas.Index(programs, name="program"))
    table = table.sort_values("log_evidence", ascending=False, kind="stable")
    gaps, variances = table["log_evidence"] - table["log_evidence"].iloc[0], table["sd"] ** 2
    table.insert(2, "difference", gaps)
    table.insert(3, "difference_sd", [0.0, *(variances.iloc[1:] + variances.iloc[0]) ** 0.5])
    table.insert(4, "probability", torch.tensor(gaps.to_numpy(), device="cpu").softmax(0).numpy())
    return table


def _row(posterior: Any) -> dict[str, Any]:
    row = {
        "log_evidence": posterior.log_evidence,
        "sd": posterior.diagnostics.log_evidence_sd,
        "converged": posterior.converged,
    }
    if hasattr(posterior, "best"):
        row |= {"fits": posterior.fits, "objects": len(posterior.best())}
    return row


def _same_data(first: Posterior, second: Posterior) -> bool:
    """Whether they observed the same numbers, whatever their sites are called."""
    one, other = (
        torch.cat([torch.empty(0), *(part.flatten().double() for part in data.values())]).sort()[0]
        for data in (first._observed(), second._observed())
    )
    return one.shape == other.shape and one.allclose(other, equal_nan=True)
