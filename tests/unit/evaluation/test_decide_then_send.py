"""The codebook and the maximum-likelihood decoder, against a closed form."""

import numpy as np
from scipy.stats import binomtest, norm

from semlink import Channel
from semlink.evaluation.schemes.decide_then_send import build_codebook, decode_maximum_likelihood


def test_two_codewords_have_the_error_rate_of_antipodal_signaling():
    message_count = 20_000
    codebook = build_codebook(codeword_count=2, symbol_count=2)
    received = Channel(snr_db=-3)(codebook[[0] * message_count], seed=0)
    error_count = decode_maximum_likelihood(received, codebook).sum().item()
    error_probability = norm.sf(np.sqrt(2 * 2 * 10**-0.3))
    assert binomtest(error_count, message_count, error_probability).pvalue > 0.001
