"""Exact inference against the forward-backward algorithm and against listing every case."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine

import inference
from tests.engine.references import Hmm, Walk, assert_near, normal_pair

YS = torch.tensor([-1.0, 2.0, 0.5, -1.0, -0.7, 2.1, 0.4, 0.5, -1.2, 1.8] * 3)


@pytest.mark.parametrize("scale", [1.0, 0.02], ids=["mild", "thousands of nats"])
def test_an_hmm_as_a_chain_and_as_a_plain_model(scale):
    evidence, filtered, smoothed = Hmm(scale).forward_backward(YS)
    model = Hmm(scale)
    chain, plain = inference.exact(model, YS), inference.exact(Hmm(scale).whole, args=(YS,))
    assert model.time == len(YS)
    assert chain.log_evidence == pytest.approx(evidence, rel=1e-6)
    assert plain.log_evidence == pytest.approx(evidence, rel=1e-6)
    assert chain.log_increments.sum() == pytest.approx(chain.log_evidence)
    close = {"atol": 1e-3 if scale < 1 else 1e-6, "rtol": 0}
    torch.testing.assert_close(chain.probs("z", "filtered"), filtered, **close)
    torch.testing.assert_close(chain.probs("z", "smoothed"), smoothed, **close)
    torch.testing.assert_close(chain.smoothed["z"], smoothed @ torch.arange(3.0).double(), **close)
    torch.testing.assert_close(chain.probs("z"), filtered[-1], **close)
    by_site = torch.stack([plain.probs(f"z{time}") for time in range(len(YS))])
    torch.testing.assert_close(by_site, smoothed, **close)


def by_listing(model, options):
    """The log evidence and each site's mean, from Pyro's own score of every combination."""
    cases = [dict(zip(options, values)) for values in itertools.product(*options.values())]
    traces = [poutine.trace(poutine.condition(model, case)).get_trace() for case in cases]
    scores = torch.stack([trace.log_prob_sum() for trace in traces]).double()
    values = {name: torch.stack([case[name] for case in cases]).double() for name in options}
    return float(scores.logsumexp(0)), {
        n: torch.tensordot(scores.softmax(0), v, 1) for n, v in values.items()
    }


def bits(*shape):
    rows = itertools.product([0.0, 1.0], repeat=math.prod(shape))
    return [torch.tensor(row).view(shape) for row in rows]


def network(read):
    def model():
        a = pyro.sample("a", dist.Bernoulli(0.3))
        with pyro.plate("rows", 3):
            b = pyro.sample("b", dist.Bernoulli(0.2 + 0.5 * a))
            pyro.sample("y", dist.Normal(read(a, b), 0.8), obs=torch.tensor([0.9, -0.2, 1.4]))

    return model, {"a": bits(), "b": bits(3)}


def in_place(a, b):
    result = a.expand(3).clone()
    result[1] = b[0]
    return result


def nested():
    with pyro.plate("groups", 2, dim=-1):
        a = pyro.sample("a", dist.Bernoulli(torch.tensor([0.3, 0.6])))
        with pyro.plate("members", 2, dim=-2):
            b = pyro.sample("b", dist.Bernoulli(0.1 + 0.7 * a))
            pyro.sample("y", dist.Normal(b, 1.0), obs=torch.tensor([[1.0, 0.2], [-0.4, 2.0]]))


def crossed():
    rows, columns = pyro.plate("rows", 2, dim=-2), pyro.plate("columns", 2, dim=-1)
    with rows:
        a = pyro.sample("a", dist.Bernoulli(0.3))
    with columns:
        b = pyro.sample("b", dist.Bernoulli(0.6))
    with rows, columns:
        pyro.sample("y", dist.Normal(a - b, 1.0), obs=torch.tensor([[1.0, 0.2], [-0.4, 2.0]]))


def assorted():
    hot = pyro.sample("hot", dist.OneHotCategorical(torch.tensor([0.2, 0.3, 0.5])))
    n = pyro.sample("n", dist.Binomial(2, hot @ torch.tensor([0.1, 0.5, 0.8])))
    pair = pyro.sample("pair", dist.Bernoulli(torch.tensor([0.4, 0.9])).to_event(1))
    pyro.factor("both", -(n - pair.sum()).square())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        network(lambda a, b: a + b),
        network(lambda a, b: b.flip(0)),
        network(lambda a, b: b.sum()),
        network(lambda a, b: b if a else 0.5),
        network(in_place),
        (nested, {"a": bits(2), "b": bits(2, 2)}),
        (crossed, {"a": bits(2, 1), "b": bits(2)}),
        (assorted, {"hot": torch.eye(3), "n": torch.arange(3.0), "pair": bits(2)}),
    ],
    ids=["plate", "flip", "sum", "branch", "in place", "nested", "crossed", "assorted"],
)
def test_small_models_against_listing_every_case(model, options):
    evidence, means = by_listing(model, options)
    answer = inference.exact(model)
    assert answer.log_evidence == pytest.approx(evidence, abs=1e-5)
    draws = answer.sample(4000, seed=0)
    for name, mean in means.items():
        torch.testing.assert_close(answer.mean(name), mean, atol=1e-5, rtol=0)
        assert_near(draws[name], mean)
        torch.testing.assert_close(draws[name].double().std(0), answer.sd(name), atol=0.04, rtol=0)


@settings(max_examples=10)
@given(st.lists(st.sets(st.integers(0, 3), max_size=3), min_size=4, max_size=4), st.integers(0, 99))
def test_any_network(parents, seed):
    weights = torch.randn(5, 5, generator=torch.Generator().manual_seed(seed))

    def model():
        nodes = []
        for row, read in enumerate([*parents, {0, 3}]):
            logit = weights[row, 4] + sum(weights[row, i] * nodes[i] for i in read if i < row)
            obs = torch.tensor(1.0) if row == 4 else None
            nodes.append(pyro.sample(f"n{row}", dist.Bernoulli(logits=logit), obs=obs))

    evidence, means = by_listing(model, {f"n{row}": bits() for row in range(4)})
    answer = inference.exact(model)
    assert answer.log_evidence == pytest.approx(evidence, abs=1e-5)
    assert all(abs(answer.mean(name) - mean) < 1e-5 for name, mean in means.items())


def test_a_large_plate_is_summed_element_by_element():
    y = torch.linspace(-2, 3, 2000)

    def model():
        with pyro.plate("points", 2000):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Bernoulli(0.3)), 1.0))

    terms = dist.Normal(torch.tensor([[0.0], [1.0]]), 1.0).log_prob(y).double()
    terms += torch.tensor([[0.7], [0.3]]).log()
    answer = inference.exact(model, {"y": y})
    assert answer.log_evidence == pytest.approx(float(terms.logsumexp(0).sum()), rel=1e-6)
    torch.testing.assert_close(answer.probs("z"), terms.softmax(0).T, atol=1e-6, rtol=0)


def test_a_chain_whose_state_grows_and_has_plates():
    class Tally:
        def init(self, state):
            state["kind"] = pyro.sample("kind", dist.Bernoulli(0.5))
            state["total"] = 0 * state["kind"]

        def step(self, state, y):
            with pyro.plate("coins", 2):
                heads = pyro.sample("heads", dist.Bernoulli(0.2 + 0.6 * state["kind"]))
            state["total"] = state["total"] + heads.sum(-1, keepdim=True)
            if y is not None:
                pyro.sample("y", dist.Normal(state["total"], 1.0), obs=y)

    totals = torch.arange(21.0)
    joint = dist.Binomial(20, torch.tensor([[0.2], [0.8]])).log_prob(totals) - math.log(2)
    joint += dist.Normal(totals, 1.0).log_prob(torch.tensor(10.5))
    answer = inference.exact(Tally(), [None] * 9 + [10.5])
    assert answer.log_evidence == pytest.approx(float(joint.logsumexp((0, 1))), abs=1e-4)
    assert abs(answer.smoothed["kind"][0] - joint.logsumexp(1).softmax(0)[1]) < 1e-4
    assert answer.filtered["kind"][0] == pytest.approx(0.5)
    assert_near(answer.sample(2000, seed=0)["total"], answer.mean("total"))


def test_what_cannot_be_summed_is_refused_by_name():
    def tangled():
        bits = pyro.sample("bits", dist.Bernoulli(0.5).expand([60]).to_event(1))
        pyro.factor("sum", bits.sum())

    def shifting():
        n = pyro.sample("n", dist.Categorical(torch.tensor([0.98, 0.01, 0.01])))
        pyro.sample("k", dist.Binomial(n.float(), 0.5))

    for call, message in [
        ((normal_pair,), "'x' takes infinitely many"),
        ((Walk(), [1.0]), "'start' takes infinitely many"),
        ((tangled,), r"2\^60 combinations for site 'bits'"),
        ((shifting,), "site 'k' can take depend"),
        ((Hmm(), [0.0, math.nan]), "stage 1.*'y1' has NaN"),
        ((lambda: Hmm().whole(YS[:2]), {"z0": 0, "z1": 2}), "impossible: site 'z1'"),
    ]:
        with pytest.raises(ValueError, match=message):
            inference.exact(*call)
