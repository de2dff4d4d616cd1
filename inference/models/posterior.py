"""A plain model's posterior, which can go back to the model for predictions."""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
from torch import Tensor

from inference.diagnostics.posterior import Posterior, Values
from inference.models.predictive import is_factor, pointwise, replicate, seen
from inference.models.preparing import Problem
from inference.particles.loop import Outcome
from inference.particles.tempering import Tempering
from programs.context import seeded


@dataclass(repr=False, eq=False)
class ModelPosterior(Posterior):
    problem: Problem | None = None
    rows: Tensor | None = None  #: the particles, as the model without its guide takes them
    fingerprint: Tensor | None = None  #: the model's densities at its example

    @staticmethod
    def of(problem: Problem, rows: Tensor, outcome: Outcome, stages: Tempering) -> "ModelPosterior":
        program, model = problem.program, problem.model
        found = vars(program.layout.unpack(rows))
        if program.deterministic:
            found |= program.run(rows).recorded
        values = {
            name: value.cpu().unflatten(0, stages.plan.shape)
            for name, value in found.items()
            if not program.messages[name]["infer"].get("is_auxiliary")
        }
        return ModelPosterior(
            values,
            outcome[:],
            {name: value.cpu() for name, value in stages.history().items()},
            {name: _dims(message) for name, message in model.messages.items()},
            program.layout.labels,
            warnings=stages.warnings(slice(None)),
            problem=problem,
            rows=model.layout.pack(found, model.blank(len(rows))).cpu(),
            fingerprint=model.run(model.example).log_likelihoods,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A model is code, and often a closure, so a pickled posterior leaves it behind."""
        return vars(self) | {"problem": None, "rows": None, "fingerprint": None}

    def _observed(self) -> Values:
        if self.problem is None or self.fingerprint is None:
            return {}
        model = self.problem.model
        with self.problem.running():
            now = model.run(model.example).log_likelihoods
            if not now.allclose(self.fingerprint, equal_nan=True):
                raise ValueError(
                    "the model or its data have changed since this posterior was made; "
                    "call to_arviz before changing them, or pass the data as args="
                )
            messages = [model.messages[name] for name in self._data_sites()]
            return {m["name"]: seen(m, model.observation(m)).cpu() for m in messages}

    def _data_sites(self) -> list[str]:
        """Factors count only in a model that has nothing else."""
        assert self.problem is not None
        model = self.problem.model
        return [n for n in model.observed if not is_factor(model.messages[n])] or model.observed

    def _predict(self, rows: Tensor) -> tuple[Values, Values]:
        assert self.problem is not None and self.rows is not None
        model, names = self.problem.model, self._data_sites()

        def both(message: dict[str, Any]) -> dict[str, Tensor] | None:
            if message["name"] not in names:
                return None
            found = {"log likelihood": pointwise(message, model.observation(message))}
            return found | replicate(message, model.observation(message))

        with self.problem.running():
            found = model.collect(both, self.rows[rows.flatten()].to(model.device))
        predictive, terms = (
            {n: v[key].cpu().unflatten(0, rows.shape) for n, v in found.items() if key in v}
            for key in ("replicate", "log likelihood")
        )
        return predictive, terms

    def _prior(self, draws: int) -> tuple[Values, Values]:
        if self.problem is None:
            return super()._prior(draws)
        model, names = self.problem.model, self._data_sites()

        def simulate(message: dict[str, Any]) -> dict[str, Tensor] | None:
            return replicate(message, message["value"]) if message["name"] in names else None

        with self.problem.running(), seeded(0, model.device):
            run = model.sample(draws)
            data = model.collect(simulate, run.values)
        values = vars(model.layout.unpack(run.values)) | run.recorded
        return (
            {name: value.cpu()[None] for name, value in values.items() if name in self.values},
            {name: value["replicate"].cpu()[None] for name, value in data.items() if value},
        )


def _dims(message: dict[str, Any]) -> list[str]:
    """A plate lends its name to its dimension."""
    value, event = message["value"], len(message["fn"].event_shape)
    if isinstance(message["fn"], dist.Unit):
        value = message["fn"].log_factor[..., None]
    plates = {f.dim: f for f in message["cond_indep_stack"] if f.vectorized}
    frames = [plates.get(index + event - value.ndim) for index in range(value.ndim)]
    return [f.name if f and f.size == size else "" for f, size in zip(frames, value.shape)]
