"""The transmitter's real responses conform to its OpenAPI document."""

import httpx
import jsonschema
import pytest

from tests.helpers.inputs import INPUTS, SENTENCE

RESULT_SCHEMA_NAMES = {
    "sentiment": "LabelResult",
    "text": "TextResult",
    "image": "ImageResult",
    "image-fast": "ImageResult",
    "retrieval": "RetrievalResult",
    "vqa": "VqaResult",
    "classification": "LabelResult",
    "segmentation": "MaskResult",
    "scene": "MaskResult",
}
MIMO_FIELDS = {"channel": "fixed", "h": [[1, "0.3j"], [0.2, 1]], "csi": "pilots"}


@pytest.fixture(scope="module")
def document(deployment):
    """The document, with its object schemas closed, so that an undeclared key fails validation."""
    openapi = httpx.get(f"{deployment.url}/openapi.json", trust_env=False).json()
    for schema in openapi["components"]["schemas"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False
    return openapi


def validate_payload(document, schema, payload):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(payload)


def validate_result(document, schema_name, result):
    validate_payload(document, {"$ref": f"#/components/schemas/{schema_name}"}, result)


@pytest.mark.parametrize(
    ("method", "route", "body", "status"),
    [
        ("post", "/v1/infer/{task}", {"text": SENTENCE, "constellation": 4, "rate": "auto", "quality": 0.9}, "200"),
        ("post", "/v1/infer/{task}", {"text": SENTENCE, **MIMO_FIELDS}, "200"),
        ("post", "/v1/infer/{task}", {"text": SENTENCE, "channel": "ideal"}, "200"),
        ("post", "/v1/infer/{task}", {"text": SENTENCE, "rate": 3}, "4XX"),
        ("post", "/v1/digital/{task}", {"text": SENTENCE}, "200"),
        ("post", "/v1/digital/{task}", {"text": SENTENCE, "snr_db": -10}, "200"),
        ("get", "/v1/tasks", None, "200"),
        ("get", "/v1/channel", None, "200"),
        ("patch", "/v1/channel", {"snr_db": 0}, "4XX"),
        ("get", "/health/ready", None, "200"),
    ],
)
def test_response_conforms_to_its_schema(deployment, document, method, route, body, status):
    response = httpx.request(
        method, deployment.url + route.format(task="text"), json=body, trust_env=False, timeout=120
    )
    assert str(response.status_code)[0] == status[0]
    schema = document["paths"][route][method]["responses"][status]["content"]["application/json"]["schema"]
    assert "$ref" in schema.get("items", schema)
    validate_payload(document, schema, response.json())


@pytest.mark.parametrize("route", ["/v1/infer/{task}", "/v1/digital/{task}"])
def test_request_schema_lists_the_fields(document, route):
    schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert {"text", "image", "rate", "snr_db"} <= schema["properties"].keys()


@pytest.mark.parametrize("task_name", INPUTS)
def test_result_conforms_to_its_tasks_schema(client, document, task_name):
    validate_result(document, RESULT_SCHEMA_NAMES[task_name], client.infer(task_name, **INPUTS[task_name])["result"])


def test_detection_result_conforms_to_its_schema(link, document, monkeypatch):
    monkeypatch.setattr(link.receiver, "components", {})
    link.install("detection")
    result = link.infer("detection", **INPUTS["segmentation"], seed=1)["result"]
    assert result["boxes"]
    validate_result(document, "DetectionResult", result)
