"""The training loop."""

import pytest
import torch
from torch import nn

from inference.learning import training


def fit(checkpoint=None, stop=None, job="line", steps=60):
    torch.manual_seed(0)
    line = nn.Linear(1, 1)

    def loss(step):
        if step == stop:
            raise KeyboardInterrupt
        x = torch.randn(16, 1)
        return (line(x) - 2 * x + 1).square().mean()

    optimizers = [torch.optim.Adam(line.parameters(), 0.2, (0.5, 0.9))]
    before = torch.get_rng_state()
    training.train(line, loss, optimizers, steps=steps, seed=1, job=job, checkpoint=checkpoint)
    assert torch.get_rng_state().equal(before) and not line.training
    return torch.cat([line.weight[0], line.bias]).detach()


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0.0)
    whole, checkpoint = fit(), tmp_path / "checkpoint"
    torch.testing.assert_close(whole, torch.tensor([2.0, -1.0]), atol=0.02, rtol=0)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint, stop=25)
    with pytest.raises(ValueError, match="other inputs or settings"):
        fit(checkpoint, job="curve")
    assert fit(checkpoint, stop=24).equal(whole)


def test_an_undefined_gradient_stops_before_it_spoils_the_weights():
    line = nn.Linear(1, 1)
    optimizers = [torch.optim.SGD(line.parameters(), 0.1)]
    with pytest.raises(FloatingPointError, match="step 0"):
        training.train(line, lambda _: (line.bias - 9).sqrt().sum(), optimizers, steps=3, seed=0)
    assert line.bias.isfinite()
