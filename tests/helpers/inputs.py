"""Inputs that several test modules share."""

from pathlib import Path

from semlink.samples import GALLERY

REPOSITORY_ROOT = Path(__file__).parents[2]
FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"
CAT = GALLERY / "cat.jpg"
COFFEE = GALLERY / "coffee.jpg"
PERSON = GALLERY / "photographer.jpg"
SENTENCE = "The committee will vote on the proposal tomorrow."
INPUTS = {
    "sentiment": {"text": "A warm, funny and deeply moving film."},
    "text": {"text": SENTENCE},
    "image": {"image": PERSON},
    "image-fast": {"image": PERSON},
    "retrieval": {"image": CAT},
    "vqa": {"image": CAT, "text": "What animal is this?"},
    "classification": {"image": COFFEE},
    "segmentation": {"image": PERSON},
    "scene": {"image": PERSON},
}
REVIEWS = ["a dull and awful film", "a wonderful , moving film", "boring from start to end", "a delight to watch"]
ROW_COUNT = 32
