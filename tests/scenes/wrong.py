"""Wrong acceptance ratios, made by corrupting a chain's tables, for the checks to catch."""

import numpy as np
from scipy.special import gammaln

from inference.scenes.chain import Chain
from inference.scenes.kernels import moves


def births_outnumber_deaths(chain):
    chain.state.shares[[moves.BIRTH, moves.DEATH]] *= 1.3, 0.7


def splits_outnumber_merges(chain):
    chain.state.shares[[moves.SPLIT, moves.MERGE]] *= 1.6, 0.4


def lists_count_as_sets(chain):
    chain.state.counts[:] -= gammaln(np.arange(len(chain.state.counts)) + 1)


def one_normaliser_for_all_worlds(chain):
    chain.status.crowded = 0


def no_interaction(chain):
    chain.status.interacts = 0


def no_virial_term(chain):
    chain.status.exclusion = 0


def half_the_likelihood(chain):
    chain.status.power = 0.5


def corrupt(monkeypatch, fault):
    """Every chain that is made from now on has this fault."""
    right = Chain.__init__
    monkeypatch.setattr(Chain, "__init__", lambda self, *given: right(self, *given) or fault(self))
