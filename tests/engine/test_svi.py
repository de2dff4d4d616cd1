"""Variational inference, with any of Pyro's guides and estimators."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import RenyiELBO, Trace_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger

import inference
from inference.learning import training


@pytest.fixture(autouse=True)
def own_parameters():
    with pyro.get_param_store().scope():
        yield


def model():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 3):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    ("family", "elbo"),
    [
        (AutoNormal, TraceGraph_ELBO()),
        (AutoNormal, RenyiELBO(0.5, 4, vectorize_particles=True)),
        (AutoNormalMessenger, Trace_ELBO()),
    ],
)
def test_a_conjugate_posterior(family, elbo):
    guide = family(model)
    losses = inference.svi(model, guide, steps=300, lr=0.08, elbo=elbo)
    evidence = dist.MultivariateNormal(torch.zeros(3), 1 + torch.eye(3))
    assert guide.median()["mean"].item() == pytest.approx(1.5, abs=0.2)
    assert len(losses) == 300
    assert inference.importance(model, guide=guide, seed=0).ess > 800
    assert abs(losses[-50:].mean() + evidence.log_prob(torch.arange(1.0, 4))) < 0.15


def fit_by_turns(stop=None, **options):
    """Each group has a parameter of its own, which is made when the group is first seen."""

    def grouped(step):
        if step == stop:
            raise KeyboardInterrupt
        mean = pyro.param(f"mean {step % 3}", torch.zeros(()))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(1.0 + step % 3))

    pyro.clear_param_store()
    losses = inference.svi(grouped, None, lambda step: [step], steps=240, lr=0.2, **options)
    return torch.stack([pyro.param(f"mean {group}") for group in range(3)]), len(losses)


def test_a_parameter_that_appears_later_is_trained_and_resumed(tmp_path, monkeypatch):
    whole, _ = fit_by_turns()
    assert whole.tolist() == pytest.approx([1, 2, 3], abs=0.1)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0.0)
    with pytest.raises(KeyboardInterrupt):
        fit_by_turns(stop=10, checkpoint=tmp_path / "checkpoint")
    monkeypatch.undo()
    resumed, steps = fit_by_turns(checkpoint=tmp_path / "checkpoint")
    assert resumed.equal(whole) and steps == 230
