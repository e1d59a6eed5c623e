"""The components that the base station can push, by name and version."""

from contextlib import suppress

from semlink.components.component import Component
from semlink.components.file_format import describe_component, list_shipped_components
from semlink.errors import ConflictError, NotFoundError
from semlink.models.unified import UnifiedModel
from semlink.schemas.basestation import ComponentRow, ComponentSummary
from semlink_basestation.store import Store


class ComponentRegistry:
    def __init__(self, store: Store, model: UnifiedModel) -> None:
        self._store = store
        self._model = model
        self._summary_by_digest: dict[str, ComponentSummary] = {}

    def add_shipped_components(self) -> None:
        """Copy them into the store, so that a rollback still finds them after an upgrade."""
        for path in list_shipped_components().values():
            with suppress(ConflictError):  # They are incompatible with a custom model.
                self.add_component(path.read_bytes())

    def add_component(self, file: bytes) -> ComponentRow:
        component = Component(file, self._model)
        return self._describe_version(self._store.add_component(component), component.digest)

    def list_components(self) -> list[ComponentRow]:
        return [self._describe_version(version, digest) for version, digest in self._store.list_components()]

    def load_component(self, reference: str) -> Component:
        """Load NAME@VERSION, or the latest version of NAME that was built for this model."""
        rows = self.list_components()
        matches = [row for row in rows if reference in (row["name"], _format_reference(row))]
        if not matches:
            references = ", ".join(map(_format_reference, rows)) or "none that fits its model"
            raise NotFoundError(
                f"unknown component {reference!r}: the base station has {references}", code="unknown_component"
            )
        best_match = max(matches, key=lambda row: (row["fits"], row["version"]))
        return Component(self._store.read_component(best_match["digest"]), self._model)

    def _describe_version(self, version: int, digest: str) -> ComponentRow:
        if digest not in self._summary_by_digest:
            self._summary_by_digest[digest] = describe_component(self._store.read_component(digest))
        summary = self._summary_by_digest[digest]
        return {**summary, "version": version, "fits": self._model.is_compatible(summary["reads"], summary["base"])}


def _format_reference(row: ComponentRow) -> str:
    return f"{row['name']}@{row['version']}"
