"""A posterior as ArviZ data, on both ArviZ 0.23 and 1.x.

ArviZ ignores weights, so ``posterior`` holds resampled draws. They stay in ancestor order, where
copies are neighbours and ArviZ's own ESS sees them. The raw weights and the diagnostics that use
them have groups of their own.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray
from torch import Tensor

from inference.particles.resampling import systematic
from inference.progress import ticking
from programs.context import seeded

_MOST_NUMBERS = 2**25  #: in a group that has every data point for every draw
_PRIOR_DRAWS = 1000


def dataset(
    values: Mapping[str, Any],
    leading: Sequence[str],
    dims: Mapping[str, Sequence[str]] | None = None,
    labels: Mapping[str, Sequence[Any]] | None = None,
) -> xarray.Dataset:
    """Variables whose first dimensions are ``leading``, with a coordinate for every dimension."""
    variables: dict[str, Any] = {}
    labels, taken = labels or {}, {"chain", "draw", *leading}
    for name, value in values.items():
        array, safe = np.asarray(value), _escaped(name)
        while safe in (*taken, *variables) or (safe != name and safe in values):
            safe += "_"
        array = array.astype(np.int8) if array.dtype == bool else array
        given = [*map(_escaped, (dims or {}).get(name, ())), *[""] * array.ndim]
        own = [
            dim if dim and dim not in (*taken, *map(_escaped, values)) else f"{safe}_dim_{index}"
            for index, dim in enumerate(given[: array.ndim - len(leading)])
        ]
        attributes = {"labels": list(map(str, labels[name]))} if name in labels else {}
        variables[safe] = ([*leading, *own], array, attributes)
    data = xarray.Dataset(variables)
    return data.assign_coords(
        {dim: ["x", "y"] if dim == "xy" else np.arange(size) for dim, size in data.sizes.items()}
    )


def _escaped(name: str) -> str:
    return name.replace("/", ".")


def _data_groups(
    posterior: Any, rows: Tensor, dims: Mapping[str, Sequence[str]], prior: bool
) -> dict[str, xarray.Dataset]:
    """For large data, these hold evenly spaced draws, and say which by their coordinate."""
    observed, leading, groups = posterior._observed(), ["chain", "draw"], {}
    most = _MOST_NUMBERS // max(sum(value.numel() for value in observed.values()), 1)
    if observed:
        draws = np.arange(0, rows.shape[1], math.ceil(rows.shape[1] / max(most // len(rows), 2)))
        predictive, terms = posterior._predict(rows[:, draws])
        for name, values in {"posterior_predictive": predictive, "log_likelihood": terms}.items():
            if values:
                group = dataset(values, leading, dims)
                groups[name] = group.assign_coords(draw=draws[: group.sizes["draw"]])
        if data := {name: value for name, value in observed.items() if not value.isnan().all()}:
            groups["observed_data"] = dataset(data, [], dims)
    if prior:
        sites, predictive = posterior._prior(min(_PRIOR_DRAWS, max(most, 2)))
        groups["prior"] = dataset(sites, leading, dims, posterior.choices)
        groups |= {"prior_predictive": dataset(predictive, leading, dims)} if predictive else {}
    return groups


def _without_masked(terms: xarray.Dataset) -> xarray.Dataset:
    """A masked point would count in ``loo`` as one that is perfectly predicted."""
    for name, variable in terms.data_vars.items():
        counts = variable.values.any((0, 1))
        if not counts.all():
            kept, own = variable.values[:, :, counts], f"{name}_point"
            terms = terms.drop_vars([name]).assign({name: (["chain", "draw", own], kept)})
            terms = terms.assign_coords({own: np.flatnonzero(counts)})
            terms = terms if counts.any() else terms.drop_dims(own)
    return terms


def _labelled(groups: dict[str, xarray.Dataset], coords: Mapping[str, Sequence[Any]]) -> None:
    for dim, labels in coords.items():
        sizes = {name: group.sizes.get(_escaped(dim)) for name, group in groups.items()}
        if not (having := [name for name, size in sizes.items() if size is not None]):
            known = sorted({str(each) for group in groups.values() for each in group.dims})
            raise ValueError(f"there are coords for {dim!r}, but the dimensions are {known}")
        for name in having:
            if sizes[name] != len(labels):
                raise ValueError(f"there are {len(labels)} coords for {dim!r}, of {sizes[name]}")
            groups[name] = groups[name].assign_coords({_escaped(dim): np.asarray(labels)})


def to_arviz(
    posterior: Any,
    coords: Mapping[str, Sequence[Any]],
    dims: Mapping[str, Sequence[str]],
    prior: bool,
) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.x on import
        import arviz

    if not posterior.converged:
        warnings.warn("this run did not converge: " + "; ".join(posterior.doubts), stacklevel=3)
    outcome = posterior.outcome
    alive = posterior._alive.nonzero()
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
    with seeded(0, alive.device), ticking(None, "to_arviz"):
        sites = [*draws, *posterior._observed()]
        for name in dims.keys() - sites:
            raise ValueError(f"there are dims for {name!r}, but the sites are {sites}")
        dims = {**posterior.dims, **dims}
        data = _data_groups(posterior, rows, dims, prior)
    groups = {
        "posterior": dataset(draws, ["chain", "draw"], dims, posterior.choices),
        "sample_stats": dataset({"ancestor": drawn(outcome.ancestors)}, ["chain", "draw"]),
        "particles": dataset(by_particle, ["chain", "particle"]),
        "diagnostics": dataset(dataclasses.asdict(figures), ["chain"]),
        "stages": dataset(by_stage, ["chain", "stage"]),
        **data,
        **posterior._extra_groups(rows),
    }
    for name, group in groups.items():
        if "draw" in group.dims and not name.startswith("prior"):
            groups[name] = group.assign_coords(chain=alive[:, 0].numpy())
    groups |= {name: dataset(v, ["step"], dims) for name, v in posterior._by_step().items()}
    _labelled(groups, coords)
    if "log_likelihood" in groups:
        groups["log_likelihood"] = _without_masked(groups["log_likelihood"])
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
