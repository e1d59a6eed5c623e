"""The backbones' features, against the transformers library."""

import pytest
import torch
import transformers

from semlink.errors import ConflictError, UnavailableError
from semlink.layers.backbone_files import locate_backbone
from semlink.layers.backbones import FEATURE_WIDTH, LANGUAGE, VISION, Backbones, normalize_pixels
from semlink.runtime.compile import eager_mode
from semlink.settings import Settings


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "e5-small-v2"
    directory.mkdir()
    original_directory = locate_backbone(LANGUAGE)
    for name in LANGUAGE.files:
        (directory / name).symlink_to(original_directory / name)
    return directory


def test_a_missing_backbone_file_is_named(tmp_path):
    with pytest.raises(UnavailableError, match=r"config\.json"):
        Backbones(tmp_path).extract_text_features(["Hello."])


def test_weights_that_do_not_match_the_pin_are_rejected(model_directory):
    (model_directory / "model.safetensors").unlink()
    (model_directory / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(ConflictError, match=LANGUAGE.sha256):
        Backbones(model_directory.parent).extract_text_features(["Hello."])


def test_text_features_match_the_transformers_model(model_directory):
    (features,) = Backbones(model_directory.parent).extract_text_features(["Hello."])
    network = transformers.AutoModel.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, do_lower_case=True)
    expected = network(**tokenizer("Hello.", return_tensors="pt")).last_hidden_state[0]
    torch.testing.assert_close(features[:, -FEATURE_WIDTH:], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_vision_tokens_match_the_transformers_model(link):
    pixels = torch.randint(256, (2, 70, 70, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    network = transformers.AutoModel.from_pretrained(locate_backbone(VISION, Settings().backbones))
    expected = network(normalize_pixels(pixels), output_hidden_states=True)
    with eager_mode():
        tokens = link.transmitter.backbones.vision.compute_tokens(pixels)
    torch.testing.assert_close(torch.cat([tokens[:, :1], tokens[:, 2:]], 1), expected.last_hidden_state)
    torch.testing.assert_close(tokens[:, 1], network.layernorm(expected.hidden_states[-2][:, 0]))
