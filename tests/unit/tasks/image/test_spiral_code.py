"""The spiral code against closed forms and against simulation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semlink.radio.signal import Received, compute_energy
from semlink.tasks.image.spiral_code import (
    build_cost_model,
    design_code,
    encode_coefficients,
    estimate_coefficients,
    rank_symbols,
)

TRIAL_COUNT = 4000


def create_plan(std, symbol_count, threshold=1.0):
    std = torch.tensor(std, dtype=torch.float64)
    return design_code(std, rank_symbols(std, threshold)[1], torch.tensor(symbol_count))


def simulate(plan, snr=0.5):
    """Return Gaussian coefficients, their symbols, and their posterior moments. An `snr` of 0.5 is the design point."""
    generator = torch.Generator().manual_seed(0)
    plans = type(plan)(*(field.expand(TRIAL_COUNT, *field.shape) for field in plan))
    coefficients = plans.std * torch.randn(plans.std.shape, generator=generator)
    symbols = encode_coefficients(coefficients, plans)
    noise = torch.randn(symbols.shape, dtype=torch.complex64, generator=generator) / snr**0.5
    received = Received(symbols + noise, torch.full(symbols.shape, snr))
    return coefficients, symbols, *estimate_coefficients(received, plans, 1024)


def test_linear_symbols_reach_the_distortion_of_optimal_power_loading():
    """With power std − 1 and noise of variance 1, the LMMSE error is std² / std."""
    std = [5.0, 4.0, 3.0, 2.0]
    coefficients, _, mean, variance = simulate(create_plan(std, 2))
    assert variance[0].tolist() == pytest.approx(std, rel=1e-4)
    assert (coefficients - mean).square().mean(0).tolist() == pytest.approx(std, rel=0.08)


@pytest.mark.parametrize(("std", "symbol_count"), [(30.0, 3), (100.0, 5)])
def test_a_spiral_has_under_half_the_error_of_a_linear_code_of_equal_energy(std, symbol_count):
    coefficients, symbols, mean, _ = simulate(create_plan([std, std], symbol_count))
    energy = compute_energy(symbols).sum(1).mean() / 2
    assert (coefficients - mean).square().mean() < 0.5 * std**2 / (1 + energy)


@pytest.mark.parametrize("snr", [0.03, 0.125, 0.5])
def test_the_posterior_variance_predicts_the_error(snr):
    coefficients, _, mean, variance = simulate(create_plan([20.0, 12.0], 3), snr)
    assert variance.mean().item() == pytest.approx((coefficients - mean).square().mean().item(), rel=0.2)


def test_the_cost_model_predicts_the_energy():
    plan = create_plan([80.0, 30.0, 9.0, 4.0, 2.0, 1.5], 8)
    coefficients, symbols, _, _ = simulate(plan)
    model = build_cost_model(plan)
    predicted = coefficients.square() @ model.energy_weights + model.energy_offset
    torch.testing.assert_close(predicted, compute_energy(symbols).sum(1), rtol=1e-4, atol=0)


def test_a_coefficient_far_above_its_deviation_is_not_clipped():
    plan = create_plan([50.0, 50.0], 3)
    coefficients = torch.tensor([1000.0, -600.0])
    symbols = encode_coefficients(coefficients, plan)
    mean, _ = estimate_coefficients(Received(symbols, torch.full(symbols.shape, 0.5)), plan, 1024)
    torch.testing.assert_close(mean, coefficients, rtol=0.02, atol=0)


@given(st.lists(st.floats(0.01, 3000), min_size=1, max_size=30), st.floats(0.4, 15), st.floats(0, 1))
def test_erased_symbols_give_the_prior_mean(std, threshold, fraction):
    plan = create_plan(sorted(std, reverse=True), 1 + int(2 * fraction * len(std)), threshold)
    symbols = encode_coefficients(plan.std, plan)
    mean, _ = estimate_coefficients(Received(symbols, torch.zeros(symbols.shape)), plan, 512)
    assert (mean.abs() < 1e-4 * plan.std).all()
