"""The `result` of each built-in task, in its JSON form."""

from typing import Annotated, Any, TypedDict

from pydantic import Field, GetPydanticSchema

type Base64Png = Annotated[str, Field(json_schema_extra={"contentEncoding": "base64", "contentMediaType": "image/png"})]


class LabelScore(TypedDict):
    """A label and its probability."""

    label: str
    score: float


class LabelResult(LabelScore):
    """The result of `sentiment` and `classification`: the most probable label, and the top labels in order."""

    top: list[LabelScore]


class TextResult(TypedDict):
    """The result of `text`."""

    text: str


class ImageResult(TypedDict):
    """The result of `image` and `image-fast`."""

    image: Base64Png


class Match(TypedDict):
    """An image of a gallery, and its cosine similarity to the query."""

    id: str
    score: float


class RetrievalResult(TypedDict):
    """The result of `retrieval`, in descending order of similarity."""

    matches: list[Match]


class VqaResult(TypedDict):
    """The result of `vqa`: the most probable answer, and its probability."""

    answer: str
    score: float


class MaskResult(TypedDict):
    """The result of `segmentation` and `scene`. Each pixel of `mask` is an index into `classes`."""

    mask: Base64Png
    classes: list[str]


class Box(TypedDict):
    """A detected object. `box` is [left, top, right, bottom] in pixels."""

    box: list[float]
    score: float


class DetectionResult(TypedDict):
    """The result of `detection`."""

    boxes: list[Box]


type BuiltInResult = LabelResult | TextResult | ImageResult | RetrievalResult | VqaResult | MaskResult | DetectionResult

# The task is chosen at run time, and a plugin defines its own keys, so the static type is a plain dictionary.
type TaskResult = Annotated[
    dict[str, Any], GetPydanticSchema(lambda _, handler: handler.generate_schema(BuiltInResult | dict[str, Any]))
]
