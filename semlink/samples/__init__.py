"""Sample inputs. CREDITS.md lists their sources."""

from pathlib import Path

FOLDER = Path(__file__).parent
GALLERY = FOLDER / "gallery"
_SENTENCE = "The committee will vote on the new radio spectrum rules tomorrow morning."
# The default input of the console and the demo for each task. The key "" is the fallback.
EXAMPLES = {
    "": {"text": _SENTENCE, "image": "gallery/cat.jpg"},
    "sentiment": {"text": "A warm, funny film that earns every one of its tears."},
    "text": {"text": _SENTENCE},
    "image": {"image": "gallery/photographer.jpg"},
    "image-fast": {"image": "gallery/photographer.jpg"},
    "retrieval": {"image": "cat-closeup.jpg"},
    "vqa": {"text": "What animal is this?", "image": "gallery/cat.jpg"},
    "classification": {"image": "orange.png"},
    "segmentation": {"image": "gallery/photographer.jpg"},
    "scene": {"image": "gallery/photographer.jpg"},
}


def list_sample_images() -> list[str]:
    """Return the images' paths relative to `FOLDER`."""
    return [
        path.relative_to(FOLDER).as_posix() for path in sorted(FOLDER.rglob("*")) if path.suffix in (".jpg", ".png")
    ]
