"""A posterior as ArviZ data, on both ArviZ 0.23 and 1.x.

ArviZ ignores weights, so ``posterior`` holds resampled draws. They stay in ancestor order, where
copies are neighbours and ArviZ's own ESS sees them. The raw weights and the diagnostics that use
them have groups of their own.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray
from torch import Tensor

from inference.particles.resampling import systematic
from programs.context import seeded

if TYPE_CHECKING:
    from inference.diagnostics.posterior import Posterior


def dataset(
    values: Mapping[str, Any],
    leading: Sequence[str],
    dims: Mapping[str, Sequence[str]] | None = None,
    labels: Mapping[str, Sequence[Any]] | None = None,
) -> xarray.Dataset:
    """Variables whose first dimensions are ``leading``, with a coordinate for every dimension."""
    variables: dict[str, Any] = {}
    labels = labels or {}
    for name, value in values.items():
        array, safe = np.asarray(value), name.replace("/", ".")
        while safe in (*leading, *variables) or (safe != name and safe in values):
            safe += "_"
        array = array.astype(np.int8) if array.dtype == bool else array
        own = (dims or {}).get(name) or [""] * (array.ndim - len(leading))
        own = [
            dim if dim and dim not in (*leading, *values) else f"{safe}_dim_{index}"
            for index, dim in enumerate(own)
        ]
        attributes = {"labels": list(map(str, labels[name]))} if name in labels else {}
        variables[safe] = ([*leading, *own], array, attributes)
    data = xarray.Dataset(variables)
    return data.assign_coords(
        {dim: ["x", "y"] if dim == "xy" else np.arange(size) for dim, size in data.sizes.items()}
    )


def to_arviz(posterior: "Posterior") -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.x on import
        import arviz

    if not posterior.converged:
        warnings.warn("this run did not converge: " + "; ".join(posterior.doubts), stacklevel=3)
    outcome = posterior.outcome
    alive = (outcome.log_evidence > -torch.inf).nonzero()
    order = outcome.ancestors[alive[:, 0]].argsort(dim=1, stable=True)
    order += alive * order.shape[1]
    with seeded(0, alive.device):
        rows = order.gather(1, systematic(outcome.log_weights.flatten()[order].exp()))

    def drawn(value: Tensor) -> Tensor:
        return value.flatten(0, 1)[rows]

    draws = {name: drawn(value) for name, value in posterior.values.items()}
    figures = posterior.diagnostics
    by_stage = {
        "ess": outcome.ess,
        "log_evidence": outcome.log_increments.cumsum(1),
        **posterior.history,
    }
    by_stage = {name: v.where(~outcome.ess.isnan(), torch.nan) for name, v in by_stage.items()}
    by_particle = {"log_weight": outcome.log_weights, "ancestor": outcome.ancestors}
    groups = {
        "posterior": dataset(draws, ["chain", "draw"], posterior.dims, posterior.labels),
        "sample_stats": dataset({"ancestor": drawn(outcome.ancestors)}, ["chain", "draw"]),
        "particles": dataset(by_particle, ["chain", "particle"]),
        "diagnostics": dataset(dataclasses.asdict(figures), ["chain"]),
        "stages": dataset(by_stage, ["chain", "stage"]),
        **posterior._extra_groups(rows),
    }
    for name in groups.keys() - {"particles", "diagnostics", "stages"}:
        groups[name] = groups[name].assign_coords(chain=alive[:, 0].numpy())
    if posterior.filtered:
        groups["filtered"] = dataset(posterior.filtered, ["step"])
    summary = {
        "inference_library": "unrender",
        "converged": int(posterior.converged),
        "doubts": "; ".join(posterior.doubts),
        "tempered": int(posterior.calibration is not None),
        "log_evidence": posterior.log_evidence,
        "log_evidence_sd": figures.log_evidence_sd,
    }
    for name in ("posterior", "diagnostics"):
        groups[name].attrs.update(summary)
    tree = xarray.DataTree.from_dict(groups)
    return arviz.InferenceData.from_datatree(tree) if arviz.__version__.startswith("0.") else tree
