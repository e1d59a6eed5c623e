"""Rebuilds the format 1 model file of commit 9bb62bb from the shipped model, which keeps all its tensors."""

from semlink.io.tensor_file import pack_tensor_file
from semlink.models.checkpoint import load_model
from semlink.models.identity import get_stored_tensors
from semlink.models.migration import migrate_tensor_name
from tests.helpers.inputs import FIXTURES_DIRECTORY


def write_released_model(path):
    model = load_model()
    model.tasks["image"] = model.tasks.pop("image-fast")
    model.curves["image"] = model.curves.pop("image-fast")
    stored_tensors = get_stored_tensors(model)
    names = (FIXTURES_DIRECTORY / "v1" / "model-tensors.txt").read_text().split()
    tensors = {name: stored_tensors[migrate_tensor_name(model, name)] for name in names}
    path.write_bytes(pack_tensor_file(model.get_metadata().model_copy(update={"format": 1}), tensors))
