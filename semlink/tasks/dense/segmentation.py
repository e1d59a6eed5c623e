"""Tasks that predict a class for every pixel."""

from torch import nn

from semlink.layers.shared import Architecture
from semlink.tasks.base import Rates, Vocabulary
from semlink.tasks.dense.base import DenseTask
from semlink.tasks.dense.layers import CELL_COUNT, DETAIL_CHANNEL_COUNT
from semlink.tasks.dense.mask_head import MaskHead
from semlink.tasks.dense.mask_metric import BinaryMaskMetric
from semlink.tasks.dense.training import MaskTraining


class MaskTask(DenseTask):
    """A subclass sets `head_spec` to a `MaskHead` with its classes, and `metric` to that head's."""

    target_field = "mask"
    training_class = MaskTraining

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.auxiliary_head = nn.Conv2d(DETAIL_CHANNEL_COUNT, len(self.labels), 1)


class SegmentationTask(MaskTask):
    """Person segmentation."""

    name = "segmentation"
    rates = Rates("message", default=1024, lowest=CELL_COUNT, highest=1024)
    head_spec = MaskHead(("background", "person"), BinaryMaskMetric())
    metric = head_spec.metric


class SceneTask(MaskTask):
    """Street scene segmentation, with CamVid's 11 classes."""

    name = "scene"
    rates = Rates("message", default=2048, lowest=CELL_COUNT, highest=2048)
    head_spec = MaskHead(
        ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist")
    )
    metric = head_spec.metric
