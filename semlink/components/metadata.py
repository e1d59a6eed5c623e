"""A component's metadata, as stored in its file and in manifests."""

from typing import Annotated

from pydantic import Field

from semlink.errors import ConflictError, InputError
from semlink.io.tensor_file import VersionedMetadata
from semlink.layers.calibration import CALIBRATION_TERM_COUNT
from semlink.models.unified import UnifiedModel
from semlink.plugins import PLUGIN_NAME_PATTERN
from semlink.utils.validation import NAME_PATTERN, Decibels


class ComponentMetadata(VersionedMetadata):
    """A component decodes the symbols of the task `reads`, and serves the task `provides` at the default `rate`.

    `base` is the task digest of `reads`, or in format 1 the digest of the whole model file. `kind` names the task
    whose head specification it uses. `min_snr_db` is the minimum SNR for analog delivery.
    """

    format: int = 2
    name: str = Field(pattern=NAME_PATTERN)
    base: str
    reads: str
    provides: str = Field(pattern=PLUGIN_NAME_PATTERN)
    kind: str = Field(default_factory=lambda fields: fields.get("reads", ""))
    rate: float
    split: int = Field(ge=0)
    rank: int = Field(gt=0, le=256)
    labels: list[str] = Field(min_length=1, max_length=10_000)
    min_snr_db: Decibels = -2.0
    calibration: list[Annotated[float, Field(ge=-20, le=20)]] | None = Field(
        None, min_length=CALIBRATION_TERM_COUNT, max_length=CALIBRATION_TERM_COUNT
    )

    def is_compatible_with(self, model: UnifiedModel) -> bool:
        return model.is_compatible(self.reads, self.base)

    def check_base_model(self, model: UnifiedModel) -> None:
        """Raise ConflictError unless `model` has the task `reads` as it was when the component was built."""
        if self.is_compatible_with(model):
            return
        if self.reads in model.tasks:
            mismatch = f"has the digest {model.get_task_digest(self.reads)} for that task"
        else:
            mismatch = "does not have that task"
        raise ConflictError(
            f"the component {self.name} was built for the task {self.reads} with the digest {self.base}, "
            f"but the model {model.digest} {mismatch}: rebuild the component",
            code="model_mismatch",
        )

    def extends_base_head(self, base_labels: list[str]) -> bool:
        """Whether the head's leading outputs are those of the task `reads`, which has `base_labels`."""
        return self.kind == self.reads and self.labels[: len(base_labels)] == base_labels

    def check_split(self, stage_count: int) -> None:
        if self.split >= stage_count:
            raise InputError(
                f"{self.name} splits at stage {self.split}, but {self.reads} has {stage_count} stages",
                parameter="split_at",
            )


def check_labels_kept(installed_labels: list[str], metadata: ComponentMetadata) -> None:
    """Raise ConflictError if the component lacks any of `installed_labels`."""
    missing_labels = sorted(set(installed_labels) - set(metadata.labels))
    if missing_labels:
        raise ConflictError(
            f"{metadata.name} lacks {len(missing_labels)} labels that the receiver has now, "
            f"such as {missing_labels[0]!r}: set replace to remove them",
            code="labels_lost",
            parameter="replace",
        )
