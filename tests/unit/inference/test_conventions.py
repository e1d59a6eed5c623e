"""The conventions of docs/channel.md, in order. Rule 2, on SNR and fading, is tested in tests/unit/radio."""

import math

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semlink import Channel
from semlink.client.base import make_request
from semlink.data.dataset import DatasetSpec
from semlink.evaluation.aggregation import aggregate_metrics
from semlink.evaluation.experiment import Experiment
from semlink.io.images import decode_image
from semlink.layers.transformer import TransformerLayer
from semlink.protos import receiver_pb2
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received, compute_energy
from semlink.runtime.compile import eager_mode
from semlink.settings import read_settings
from semlink.tasks.base import Sample, collate
from semlink.tasks.registry import TASKS
from tests.helpers.inputs import CAT, COFFEE, INPUTS, SENTENCE

DECODER_LAYER_COUNT = 8


def encode_frame(link, task_name, **fields):
    return link.encode(task_name, make_request(**INPUTS[task_name] | fields))


def compute_metrics(task_name, results, samples):
    metric = TASKS[task_name].metric
    statistics = [
        metric.compute_sample_statistics(result, sample) for result, sample in zip(results, samples, strict=True)
    ]
    return aggregate_metrics(metric, statistics)


@pytest.mark.parametrize("task_name", INPUTS)
@pytest.mark.parametrize("rate_name", ["lowest", "default", "highest"])
def test_frame_has_unit_power_and_its_reported_count_within_the_budget(link, task_name, rate_name):
    rate = getattr(TASKS[task_name].rates, rate_name)
    frame = encode_frame(link, task_name, rate=rate)
    response = link.infer(task_name, **INPUTS[task_name], rate=rate)
    unit_count = math.prod(frame.header.shape) * (3 if task_name in ("image", "image-fast") else 1)
    assert frame.symbols.dtype == torch.complex64
    assert compute_energy(frame.symbols).mean() == pytest.approx(1, abs=1e-4)
    assert response["link"]["symbols"]["total"] == len(frame.symbols)
    assert len(frame.symbols) <= rate * unit_count + 1e-6


@given(st.integers(6, 70), st.integers(6, 70), st.floats(1 / 6, 1 / 3), st.sampled_from([0, 128, 255]))
def test_image_budget_includes_side_information_and_excludes_padding(link, width, height, rate, gray_level):
    response = link.infer("image", image=Image.new("L", (width, height), gray_level), rate=rate)
    counts = response["link"]["symbols"]
    assert counts["side"] > 0
    assert counts["payload"] + counts["side"] == counts["total"] == math.floor(3 * width * height * rate + 1e-6)
    assert response["link"]["measured"]["transmit_power"] == pytest.approx(1, abs=1e-4)


def test_symbol_and_slot_counts_include_pilots(link):
    options = {"channel": "rayleigh", "tx_antennas": 2, "rx_antennas": 2, "coherence": 10, "csi": "pilots", "pilots": 3}
    report = link.infer("vqa", **INPUTS["vqa"], rate=31, **options)["link"]
    # 16 slots make two blocks, each with 3 · 2 pilot slots on 2 antennas.
    assert report["symbols"] == {"payload": 31, "pilots": 24, "side": 0, "total": 55}
    assert report["time_slots"] == 16 + 12


@pytest.mark.parametrize(
    ("task_name", "first", "second"),
    [
        ("image", {"image": Image.new("RGB", (20, 9), "red")}, {"image": Image.new("RGB", (20, 9), "navy")}),
        ("sentiment", {"text": "Good."}, {"text": "Very bad indeed."}),
    ],
)
def test_header_depends_only_on_the_shape(link, task_name, first, second):
    assert encode_frame(link, task_name, **first).header == encode_frame(link, task_name, **second).header


def test_receiver_message_has_no_field_for_the_input_or_the_seed():
    fields = {
        field.name: field.message_type and set(field.message_type.fields_by_name)
        for field in receiver_pb2.ReceivedChunk.DESCRIPTOR.fields
    }
    header_fields = {"task", "rate", "shape", "model", "gallery", "tuned_snr_db"}
    assert fields == {"header": header_fields, "signal": {"samples", "snr"}, "request_id": None}


@pytest.mark.parametrize(
    ("task_name", "first", "second"),
    [
        ("sentiment", {"text": "Superb."}, {"text": "Dreadful."}),
        ("classification", {"image": CAT}, {"image": COFFEE}),
        ("retrieval", {"image": CAT}, {"image": COFFEE}),
        ("vqa", INPUTS["vqa"], {"image": COFFEE, "text": "Is it hot?"}),
        ("text", {"text": "x"}, {"text": "?"}),
        ("image", {"image": Image.new("RGB", (16, 16), "white")}, {"image": Image.new("RGB", (16, 16), "black")}),
    ],
)
def test_output_is_independent_of_input_when_channel_gain_is_zero(link, task_name, first, second):
    def infer_result(inputs, **settings):
        return link.infer(task_name, **inputs, **settings)["result"]

    zero_gain = {"channel": "fixed", "h": [[0]], "csi": "none", "seed": 1}
    assert infer_result(first, **zero_gain) == infer_result(second, **zero_gain)
    assert infer_result(first, snr_db=18) != infer_result(second, snr_db=18)


def test_sentiment_confidence_is_low_at_minus_30_db(link):
    responses = [link.infer("sentiment", **INPUTS["sentiment"], snr_db=-30, seed=seed) for seed in range(20)]
    assert max(response["result"]["score"] for response in responses) < 0.7


def test_text_is_not_recovered_at_minus_30_db(link):
    words = link.infer("text", SENTENCE, snr_db=-30, seed=1)["result"]["text"].split()
    assert {"committee", "vote", "tomorrow."}.isdisjoint(words)


@torch.no_grad()
def run_first_sample(link, task_name, samples):
    """Run `samples` as one batch, and return the first sample's symbols and decoder output."""
    task = link.model.get_task(task_name)
    batch = collate(task.preprocess(samples, link.transmitter.backbones))
    symbols, _ = task.encode(link.model.core, batch, task.rates.default)
    rows = [Channel(snr_db=6)(row, seed=1) for row in symbols]
    received = Received(torch.stack([row.symbols for row in rows]), torch.stack([row.snr for row in rows]))
    outputs = task.decode(link.model.core, received, task.rates.default, task.get_shape(batch))
    return symbols[0], outputs[0].float()


@pytest.mark.parametrize("task_name", INPUTS)
def test_output_is_independent_of_other_samples_in_the_batch(link, task_name):
    cat = decode_image(CAT.read_bytes()).resize((40, 24))
    samples = [Sample("a", cat), Sample("?", Image.new("RGB", cat.size, "white")), Sample("7", cat.rotate(180))]
    expected_symbols, expected_output = run_first_sample(link, task_name, samples[:1])
    symbols, output = run_first_sample(link, task_name, samples)
    torch.testing.assert_close(symbols, expected_symbols, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        output, expected_output, atol=1 if task_name in ("image", "image-fast") else 1e-3, rtol=0
    )


@pytest.mark.parametrize("task_name", ["sentiment", "retrieval", "vqa", "classification"])
def test_lower_rate_is_a_prefix_of_a_higher_rate(link, task_name):
    prefix = encode_frame(link, task_name, rate=64).symbols[:16]
    expected = prefix / compute_energy(prefix).mean().sqrt()
    torch.testing.assert_close(encode_frame(link, task_name, rate=16).symbols, expected)


@pytest.mark.parametrize("task_name", INPUTS)
def test_layers_after_the_exit_layer_do_not_run(link, task_name):
    called_modules = set()
    layers = list(link.model.core.decoder.layers)
    link.load_sample_gallery("samples")
    with (
        eager_mode(),
        torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called_modules.add(module)),
    ):
        exit_layer = link.infer(task_name, **INPUTS[task_name], snr_db=0)["link"]["exit_layer"]
    expected = [index < exit_layer for index in range(DECODER_LAYER_COUNT)]
    assert [layer in called_modules for layer in layers] == expected
    assert all(isinstance(layer, TransformerLayer) for layer in layers)


def test_eval_reports_transmitted_symbols_including_pilots(link, tmp_path):
    (tmp_path / "train.txt").write_text(f"{SENTENCE}\nThank you.\n")
    channels = [ChannelSettings(channel="rayleigh", csi="pilots", pilots=5)]
    experiment = Experiment("text", DatasetSpec(source=str(tmp_path)), channels)
    (row,) = experiment.run(link.receiver, link.transmitter.backbones, read_settings())
    payload_counts = [len(encode_frame(link, "text", text=text).symbols) for text in (SENTENCE, "Thank you.")]
    assert row["symbols"] == np.mean(payload_counts) + 5
    assert row["n"] == 2


def test_bleu_is_the_cased_corpus_score_of_sacrebleu():
    references = [
        "The House rose and observed a minute's silence.",
        "We shall vote on it tomorrow, at noon.",
        "Thank you.",
    ]
    hypotheses = ["the House rose and observed a minute's silence.", "We shall vote it tomorrow, at noon.", ""]
    metrics = compute_metrics("text", [{"text": text} for text in hypotheses], [Sample(text) for text in references])
    expected_bleu = sacrebleu.corpus_bleu(hypotheses, [references]).score / 100
    assert metrics == pytest.approx({"bleu": expected_bleu, "word_error_rate": 4 / 18})


def test_calibration_error_weights_each_bin_by_its_size():
    predictions = [("a", 0.9), ("a", 0.9), ("a", 0.9), ("b", 0.9), ("a", 0.3)]
    results = [{"label": label, "score": score} for label, score in predictions]
    metrics = compute_metrics("sentiment", results, [Sample(label="a")] * len(results))
    assert metrics == pytest.approx({"accuracy": 0.8, "calibration_error": 4 / 5 * (0.9 - 0.75) + 1 / 5 * (1 - 0.3)})


def test_psnr_is_the_mean_over_images():
    results = [{"image": Image.new("RGB", (4, 4), (error,) * 3)} for error in (1, 10)]
    metrics = compute_metrics("image", results, [Sample(image=Image.new("RGB", (4, 4)))] * 2)
    peak_db = 20 * np.log10(255)
    assert metrics == pytest.approx({"psnr": peak_db - 10, "psnr_of_mean_mse": peak_db - 10 * np.log10(50.5)})
