"""The fast reading, the particle filter and exact elimination are one posterior."""

import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceEnum_ELBO

import inference
from guides.agents.inverse import Inverse
from inference.agents import futures
from inference.agents.filtering import _power
from inference.agents.learning import Corpus
from inference.agents.reading import passages, read
from programs.agents.chain import Mover
from programs.agents.effects import Effects, _student
from programs.agents.looks import CHANGE
from tests.strays import no_strays


@pytest.fixture(scope="module")
def cases(observer, takes):
    """Short clips, so that agency is still in doubt, each with one mover."""
    sightings = [observer.see(take.frames[:6]) for take in takes[:4]]
    found = [(s, int(e)) for s in sightings for e in s.tracks.moves().nonzero()]
    return sorted(found, key=lambda case: abs(observer.read(case[0]).log_odds[case[1]]))[:2]


def test_the_reading_is_the_exact_posterior(observer, cases):
    for sighting, entity in cases:
        chain, reading = observer.mover(sighting, entity), observer.read(sighting)
        exact = inference.exact(chain, range(len(chain)))
        assert exact.mean("agency") == pytest.approx(
            float(reading.log_odds[entity].sigmoid()), abs=1e-4
        )
        assert torch.allclose(
            -exact.log_increments.float(), reading.surprise[:-1, entity], atol=1e-3
        )
        assert torch.equal(
            exact.probs("action", "smoothed").argmax(-1), reading.actions[:-1, entity]
        )
        goals = exact.probs("goal", "smoothed") / exact.mean("agency")
        best = goals.gather(1, reading.goals[:-1, entity, None])[:, 0]
        assert torch.allclose(best.float(), reading.confidence[:-1, entity], atol=1e-3)


class Unweighted(Inverse):
    """Draws from the posterior but reports the prior's density, which makes every weight wrong."""

    def step(self, state, step):
        goal = dist.Categorical(self.model.fits(state, step)).sample()
        pyro.sample("goal", dist.Delta(goal, self.model.goals(state, step)[:, 0] * 0 - 1))


def test_the_filter_agrees_with_exact_and_a_wrong_weight_does_not(observer, cases):
    for sighting, entity in cases:
        chain = observer.mover(sighting, entity)
        exact = inference.exact(chain, range(len(chain)))
        posterior = observer.smc(sighting, entity, particles=500, runs=16, seed=0)
        tolerance = 4 * posterior.diagnostics.log_evidence_sd / math.sqrt(16)
        assert abs(posterior.log_evidence - exact.log_evidence) < tolerance < 0.3
        spread = posterior.values["agency"].mul(posterior.weights).sum(1).mul(16).std() / 4
        assert abs(posterior.mean("agency") - exact.mean("agency")) < 4 * spread + 0.005
        wrong = inference.smc(chain, range(len(chain)), guide=Unweighted(chain), seed=0)
        assert abs(wrong.log_evidence - exact.log_evidence) > tolerance
    assert {"agency", "goal", "action"} <= set(posterior.to_arviz()["posterior"].data_vars)


def test_calibration_lowers_the_power_only_when_the_ess_would_collapse(observer, cases):
    sharp = torch.linspace(0, -200, 1000)
    assert _power(sharp / 200) == 1
    assert inference.particles.loop.effective_size(_power(sharp) * sharp) == pytest.approx(
        100, rel=0.02
    )
    chain = observer.mover(*cases[0])
    flat = Mover(chain.factors, chain.me, chain.log_odds, lambda weights: torch.zeros(()))
    posterior = inference.smc(flat, range(len(flat)), guide=Inverse(flat), particles=200, seed=0)
    assert posterior.ess == pytest.approx(200, rel=1e-3)


def test_short_passages_give_the_same_filter(observer, takes):
    tracks = observer.see(takes[1].frames).tracks
    whole, parts = (list(passages(observer.model, tracks, length)) for length in (128, 7))
    assert len(parts) == 5
    assert torch.allclose(whole[0].goals, torch.cat([part.goals for part in parts], 1), atol=1e-4)


@given(st.permutations(range(5)))
def test_the_order_of_the_slots_does_not_matter(observer, cases, order):
    tracks = cases[0][0].tracks
    first, second = read(observer.model, tracks), read(observer.model, tracks[:, order])
    assert torch.allclose(first.agency[order], second.agency, atol=1e-4)


def test_a_teleport_is_the_most_surprising_frame(observer, takes):
    tracks = observer.see(takes[2].frames).tracks
    tracks.position[17:, tracks.moves().byte().argmax()] += 9.0
    assert read(observer.model, tracks).surprise.sum(1).argmax() in (16, 17)


def test_rollouts_follow_a_ball_and_decode_to_the_scene(observer, takes):
    take = takes[3]
    sighting = observer.see(take.frames)
    drawn = observer.rollouts(sighting, 12, 2, samples=15, seed=0)
    truth = torch.tensor(take.positions[12:15, 1]).float()
    ball = (drawn.positions[0, 0] - truth[0]).norm(dim=-1).argmin()
    assert (drawn.positions[:, 2, ball] - truth[2]).norm(dim=-1).median() < 1.5
    assert abs(drawn.frames[0, 0].astype(float) - take.frames[12]).mean() < 1
    again = observer.rollouts(sighting, 12, 2, samples=15, seed=0, decode=False)
    assert torch.equal(drawn.positions, again.positions) and drawn.positions[:, 2].std(0).max() > 0
    with pytest.raises(ValueError, match="frame must be"):
        observer.rollouts(sighting, 30, 2)


def test_the_noise_is_a_normalised_student_t():
    point, scale = torch.tensor([0.3, -0.4]), torch.tensor(0.2)
    reference = dist.MultivariateStudentT(4.0, torch.zeros(2), scale * torch.eye(2))
    assert _student(point.square().sum(), scale, 2) == pytest.approx(
        float(reference.log_prob(point))
    )


def test_em_recovers_inertia_and_pushes():
    torch.manual_seed(0)
    pushes = torch.tensor([[0.0, 0.0], [0.6, 0.0], [0.0, -0.6]])
    velocity, action = torch.randn(900, 2), torch.randint(3, (900,))
    change = torch.zeros(900, CHANGE)
    change[:, :2] = 0.6 * velocity + pushes[action] + 0.04 * torch.randn(900, 2)
    effects = Effects(3)
    effects.fit(velocity, change)
    assert torch.allclose(effects.inertia, torch.tensor(0.6), atol=0.03)
    assert torch.cdist(pushes, effects.start[:, :2]).amin(1).max() < 0.03


def test_no_tensor_is_made_off_the_device(observer, cases):
    model, tracks = observer.model, cases[0][0].tracks
    corpus, elbo = Corpus(model, [tracks], torch.device("cpu")), TraceEnum_ELBO(max_plate_nesting=1)
    with no_strays(), pyro.validation_enabled(False):
        assert read(model, tracks).agency.isfinite().all()
        assert futures.rollouts(model, tracks, 2, 2).position.isfinite().all()
        assert futures.action_after_next(model, next(passages(model, tracks))).isfinite().all()
        batch = corpus.batch(10)
        assert model.factors(batch).forward()[0].isfinite().all()
    assert elbo.differentiable_loss(model, lambda steps: None, batch).isfinite()


@pytest.mark.gpu
def test_a_gpu_reads_and_trains_as_the_cpu_does(observer, takes):
    from unrender import agents

    tracks = observer.see(takes[0].frames).tracks
    there = read(copy.deepcopy(observer.model).cuda(), tracks)
    assert torch.allclose(there.agency, read(observer.model, tracks).agency, atol=1e-3)
    trained = agents.train([take.frames for take in takes], steps=20, device="cuda")
    sighting = trained.see(takes[0].frames)
    entity = int(sighting.tracks.moves().byte().argmax())
    assert math.isfinite(trained.smc(sighting, entity).log_evidence)
    assert trained.rollouts(sighting, 5, 3).frames.shape == (1, 4, 80, 80, 3)


def test_svi_finds_a_conjugate_posterior():
    def model(data):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("data", dist.Normal(mean, 1.0).expand([3]).to_event(1), obs=data)

    def guide(data):
        scale = pyro.param("scale", torch.ones(()), constraint=dist.constraints.positive)
        pyro.sample("mean", dist.Normal(pyro.param("loc", torch.zeros(())), scale))

    with pyro.get_param_store().scope():
        inference.svi(model, guide, [torch.tensor([1.0, 2.0, 3.0])], steps=500, lr=0.04)
        assert pyro.param("loc").item() == pytest.approx(1.5, abs=0.12)
        assert pyro.param("scale").item() == pytest.approx(0.5, abs=0.1)
