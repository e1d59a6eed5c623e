"""The types of SigMF metadata. The `sigmf` package is slow to import, and these do not need it."""

from typing import Any, NotRequired, TypedDict

# Any extension may add `namespace:name` keys, so a section's keys are open.
type SigmfFields = dict[str, Any]

SigmfMetadata = TypedDict(
    "SigmfMetadata",
    {"global": SigmfFields, "captures": NotRequired[list[SigmfFields]], "annotations": NotRequired[list[SigmfFields]]},
)
