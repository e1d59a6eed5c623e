"""The language prior's forward-backward algorithm, against an exhaustive sum."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch

from semlink.tasks.text.language_model import BigramModel
from semlink.tasks.text.language_model_fitting import fit_bigram_model

TOKEN_COUNT = 6


@pytest.fixture(scope="module")
def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        bigram_model = BigramModel(TOKEN_COUNT)
        fit_bigram_model(bigram_model, [torch.tensor([0, 1, 2])] * 20 + list(torch.randint(TOKEN_COUNT, (12, 3))))
    return bigram_model


@pytest.fixture(scope="module")
def transitions(model):
    all_ids = torch.arange(TOKEN_COUNT + 1)[None]
    return model._compute_transitions(all_ids, all_ids)[0]


def test_transitions_are_normalized_for_a_skewed_corpus(transitions):
    torch.testing.assert_close(transitions.sum(1), torch.ones(TOKEN_COUNT + 1), atol=0.03, rtol=0)


def test_frequent_bigram_has_a_high_probability(transitions):
    assert transitions[0, 1] > 0.6


def test_posterior_equals_the_sum_over_all_paths(model, transitions):
    candidates = torch.tensor([[0, 3, 5], [1, 4, -1], [2, 0, 3]])
    log_likelihoods = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
    log_likelihoods[1, 2] = -1e4
    expected = torch.zeros(3, 3)
    for path in product(range(3), repeat=3):
        ids = [TOKEN_COUNT, *candidates[range(3), path], TOKEN_COUNT]
        prior = np.prod([transitions[pair] for pair in pairwise(ids)])
        expected[range(3), path] += log_likelihoods[range(3), path].sum().exp() * prior
    posterior = (log_likelihoods + model.compute_log_context(candidates, log_likelihoods)).softmax(1)
    torch.testing.assert_close(posterior, expected / expected.sum(1, keepdim=True), atol=1e-5, rtol=0)
