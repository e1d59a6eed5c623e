"""Per-task identity: a digest of only the tensors and settings that one task runs.

Frames, components and galleries record this digest, so they stay valid when another task is retrained or added.
"""

import json

from torch import Tensor, nn

from semlink.io.tensor_file import compute_digest
from semlink.layers.shared import Core
from semlink.tasks.base import Task

# Files written before task digests existed record the digest of a whole checkpoint. This is the released one, with the
# digests of its tasks. They are constants of the file formats, and must not be updated when the weights change.
RELEASED_DIGEST = "sha256:1e72a0bc48f306494ac43f7151f82b96a4f310afc66f85be9dbf1032e5289e66"
_RELEASED_IMAGE_DIGEST = "sha256:f63869b400e571a3a7ee16bac7284f3049f565af16ad7bf706cb71895140fba7"
RELEASED_TASK_DIGESTS = {
    "sentiment": "sha256:54592de0c58b65944baa98e6477968a42cbb66004ac0464fdd20590c4e29ae8f",
    "text": "sha256:e1e806e25400d92c553ee6f6fa8020176e105b4135b6294ed70930644dde1813",
    "image": _RELEASED_IMAGE_DIGEST,
    "image-fast": _RELEASED_IMAGE_DIGEST,
    "retrieval": "sha256:1361f276c769eda3caabe92a4d5d1ea7f9fa3270c3e3aff26e704f99e5804644",
    "vqa": "sha256:bb32671a33897794316646604a878f2c396bc90662769e50ddbb2d71753b9e9b",
    "classification": "sha256:64ba1aff4c33ddc109e041907cfe435339a64087c2956ae9c8713e0ae0b5478c",
    "segmentation": "sha256:be2291ef6f8240afdbed2cc047e7b84a18c5037b207baa506b62d478381990ea",
    "scene": "sha256:59b19a541ac7e030c421ba9af2b0388a3bb625875ff3d527dfec97a056d7fb1d",
}
# The task that has each retrained task's released weights. It decodes stored frames, and training starts from it.
PREDECESSOR_TASKS = {"image": "image-fast"}


def compute_task_digest(task: Task, core: Core) -> str:
    """Hash everything that determines `task`'s outputs, except its name. Tensor shapes imply the other dimensions."""
    settings = {
        "backbones": [pin.sha256 for pin in task.backbones],
        "exit_layer": task.exit_layer,
        "heads": task.architecture.heads,
        "photo_side": task.photo_side,
        "vocabulary": task.vocabulary,
    }
    tensors = get_stored_tensors(task, "task.")
    for name, module in task.get_shared_modules(core).items():
        tensors |= get_stored_tensors(module, f"core.{name}.")
    return compute_digest(json.dumps(settings, sort_keys=True), tensors)


def get_stored_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return `module`'s state as a model file stores it: on the CPU, with floating-point values in half precision."""
    return {
        name: tensor.cpu().half() if tensor.is_floating_point() else tensor.cpu()
        for name, tensor in module.state_dict(prefix=prefix).items()
    }
