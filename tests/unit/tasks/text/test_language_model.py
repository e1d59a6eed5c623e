"""The bigram language model, against its definition."""

import pytest
import torch

from semlink.tasks.text.language_model import BigramModel
from semlink.tasks.text.language_model_fitting import fit_bigram_model

TOKEN_COUNT = 12


@pytest.fixture(scope="module")
def model():
    bigram_model = BigramModel(TOKEN_COUNT)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        fit_bigram_model(bigram_model, list(torch.randint(TOKEN_COUNT, (40, 6))))
    return bigram_model


def build_transition_matrix(model):
    matrix = (model.previous_embeddings @ model.next_embeddings.T + model.log_backoff[:, None] + model.bias).exp()
    for pair_index, previous_id in enumerate(torch.repeat_interleave(model.successor_counts)):
        log_probability = model.pair_counts[pair_index] / 16 - model.log_count[previous_id]
        matrix[previous_id, int(model.successor_ids[pair_index])] += log_probability.exp()
    return matrix


def test_transition_probabilities_sum_to_one(model):
    torch.testing.assert_close(build_transition_matrix(model).sum(1), torch.ones(TOKEN_COUNT + 1), atol=0.03, rtol=0)


@pytest.mark.parametrize("candidate_count", [1, 5, TOKEN_COUNT])
def test_transition_probabilities_match_the_dense_definition(model, candidate_count):
    generator = torch.Generator().manual_seed(0)
    lattice = torch.stack([torch.randperm(TOKEN_COUNT + 1, generator=generator)[:candidate_count] for _ in range(9)])
    expected = build_transition_matrix(model)[lattice[:-1, :, None], lattice[1:, None]].clamp_min(1e-12)
    torch.testing.assert_close(model._compute_transitions(lattice[:-1], lattice[1:]), expected)
