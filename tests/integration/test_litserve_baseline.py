"""The benchmark's LitServe baseline, and the load generator against it."""

import json

import httpx
import numpy as np
import pytest

from semlink.benchmark.cases import generate_cases
from semlink.benchmark.litserve_baseline import LitServeConfig, run_litserve
from semlink.benchmark.load_generator import run_load
from semlink.errors import SemlinkError
from tests.helpers.assertions import assert_same_result


@pytest.fixture(scope="module")
def litserve_url():
    with run_litserve(LitServeConfig(worker_count=1, max_batch_size=4, batch_timeout_ms=2), 1) as (url, _):
        yield url


@pytest.fixture(scope="module")
def bodies():
    (case,) = generate_cases(["text", "image"], lambda name: name == "text, 5 words", np.random.default_rng(0))
    return [{**body, "task": "text", "seed": 1} for body in case.bodies[:8]]


def test_litserve_baseline_matches_the_link(litserve_url, bodies, link):
    response = httpx.post(litserve_url, json=bodies[0], trust_env=False).json()
    assert_same_result(response["result"], link.infer(**bodies[0])["result"])


def test_load_generator_sends_the_minimum_request_count(litserve_url, bodies):
    encoded_bodies = [json.dumps(body).encode() for body in bodies]
    assert run_load(litserve_url, encoded_bodies, client_count=4, duration_s=0, min_request_count=8).request_count == 8


def test_load_generator_raises_on_an_error_status(litserve_url):
    with pytest.raises(SemlinkError, match=r"\b[45]\d\d\b"):
        run_load(litserve_url, [b"{}"], client_count=1, duration_s=0, min_request_count=1)
