"""Reading and augmenting masks and boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semlink.data.augmentation import create_views
from semlink.data.dataset import TaskDataset
from semlink.errors import InputError
from semlink.io.images import decode_mask, encode_png
from semlink.tasks.base import VOID, Sample
from semlink.tasks.dense.detection import DetectionTask
from semlink.tasks.dense.segmentation import SceneTask, SegmentationTask


@given(st.integers(0, 60), st.integers(0, 40), st.integers(20, 60), st.integers(20, 60))
def test_view_applies_one_transform_to_image_mask_and_boxes(x, y, width, height):
    box = (x, y, x + width, y + height)
    mask = Image.new("L", (120, 100))
    mask.paste(1, box)
    image = mask.point(lambda value: 255 * value).convert("RGB")
    for view in create_views(Sample(image=image, mask=mask, boxes=np.array([box], float)), 4):
        class_indices = np.asarray(view.mask)
        assert ((np.asarray(view.image)[..., 0] > 90) == class_indices)[class_indices != VOID].mean() > 0.98
        for view_box in view.boxes:
            assert view_box == pytest.approx(Image.fromarray(class_indices == 1).getbbox(), abs=1.5)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "I;16"])
@pytest.mark.parametrize(
    ("values", "expected"), [([0, 255, 255], [0, 1, 1]), ([40, 200, 255], [0, 1, 1]), ([0, 3, 255], [0, 1, VOID])]
)
def test_binary_and_instance_masks_are_normalized(mode, values, expected):
    mask = decode_mask(encode_png(Image.fromarray(np.uint8([values])).convert(mode)))
    assert np.asarray(SegmentationTask.metric.normalize_mask(mask)).tolist() == [expected]


@pytest.mark.parametrize(
    ("task_class", "ground_truth", "cause"),
    [
        (SceneTask, Image.new("RGB", (4, 4), "red"), "class indices"),
        (SceneTask, Image.new("L", (4, 4), 40), "value 40"),
        (SegmentationTask, Image.new("L", (4, 5)), "but a mask of"),
        (SegmentationTask, Image.new("RGBA", (4, 4)), "opaque"),
        (DetectionTask, [[3, 3, 1, 1]], "x0 < x1"),
        (DetectionTask, [[1, 1, 3]], "x0 < x1"),
        (DetectionTask, [[0.1, 0.1, 0.9, 0.9]], "in pixels"),
        (DetectionTask, [[5, 5, 9, 9]], "inside the image"),
    ],
)
def test_invalid_ground_truth_is_rejected_with_the_cause(write_dataset, task_class, ground_truth, cause):
    spec = write_dataset(image=[Image.new("RGB", (4, 4))], **{task_class.target_field: [ground_truth]})
    with pytest.raises(InputError, match=cause):
        list(TaskDataset(spec, task_class))
