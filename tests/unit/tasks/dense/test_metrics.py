"""Average precision against pycocotools, and IoU against a worked example."""

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from semlink.evaluation.aggregation import aggregate_metrics
from semlink.tasks.base import VOID, Sample
from semlink.tasks.dense.detection import DetectionTask
from semlink.tasks.dense.segmentation import SceneTask

IMAGE_COUNT = 30


def build_coco_annotation(image_id, box):
    return {"image_id": image_id, "category_id": 1, "bbox": [*box[:2], *(box[2:] - box[:2])], "iscrowd": 0, "area": 1}


def compute_coco_precisions(annotations, detections):
    """Return pycocotools' AP at IoU thresholds of 0.5 and 0.75."""
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(IMAGE_COUNT)],
        "categories": [{"id": 1}],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[1:3]


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    scores = iter(rng.permutation(1000) / 1000)
    statistics = []
    annotations = []
    detections = []
    for image_id in range(IMAGE_COUNT):
        true_boxes = rng.uniform(0, 60, (rng.integers(4), 2)).repeat(2, 0).reshape(-1, 4) + np.array([0, 0, 30, 50])
        predicted_boxes = np.concatenate([true_boxes, true_boxes[:1], [[0, 0, 20, 20]]])
        predicted_boxes += rng.normal(0, 3, predicted_boxes.shape)
        ranked_boxes = sorted(((next(scores), box) for box in predicted_boxes), key=lambda pair: -pair[0])
        result = {"boxes": [{"box": box.tolist(), "score": score} for score, box in ranked_boxes]}
        statistics.append(DetectionTask.metric.compute_sample_statistics(result, Sample(boxes=true_boxes)))
        annotations += [build_coco_annotation(image_id, box) for box in true_boxes]
        detections += [build_coco_annotation(image_id, box) | {"score": score} for score, box in ranked_boxes]
    metrics = aggregate_metrics(DetectionTask.metric, statistics)
    assert list(metrics.values()) == pytest.approx(compute_coco_precisions(annotations, detections), abs=2e-3)


def test_iou_excludes_void_pixels_and_absent_classes():
    metric = SceneTask.metric
    ground_truth = metric.normalize_mask(Image.fromarray(np.uint8([[0, 0, 1, 1, 11, VOID]])))
    prediction = Image.fromarray(np.uint8([[0, 1, 1, 5, 3, 3]]))
    statistics = metric.compute_sample_statistics({"mask": prediction}, Sample(mask=ground_truth))
    expected = {"miou": (1 / 2 + 1 / 3) / 2, "pixel_accuracy": 1 / 2}
    assert aggregate_metrics(metric, [statistics]) == pytest.approx(expected)
