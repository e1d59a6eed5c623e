"""Compares task results within the tolerance of floating-point rounding."""

import base64

import numpy as np

from semlink.io.images import decode_image, decode_mask

_NUMBER_TOLERANCE = 1e-3
_PIXEL_TOLERANCE = 1
_MAX_MASK_MISMATCH_FRACTION = 1e-3


def are_results_equivalent(first: object, second: object) -> bool:
    """Labels and text must be equal, numbers within 0.001, pixels within 1, and masks equal in over 99.9% of pixels."""
    match first, second:
        case {"image": str(first_image)}, {"image": str(second_image)}:
            return _are_images_equivalent(first_image, second_image)
        case (
            {"mask": str(first_mask), "classes": first_classes},
            {"mask": str(second_mask), "classes": second_classes},
        ):
            return first_classes == second_classes and _are_masks_equivalent(first_mask, second_mask)
        case dict() as first_fields, dict() as second_fields:
            return first_fields.keys() == second_fields.keys() and all(
                are_results_equivalent(value, second_fields[key]) for key, value in first_fields.items()
            )
        case list(first_items), list(second_items):
            return len(first_items) == len(second_items) and all(
                map(are_results_equivalent, first_items, second_items, strict=True)
            )
        case float(first_number), float(second_number) | int(second_number):
            return abs(first_number - second_number) <= _NUMBER_TOLERANCE
    return first == second


def _are_images_equivalent(first_base64: str, second_base64: str) -> bool:
    first = np.asarray(decode_image(base64.b64decode(first_base64)), np.int16)
    second = np.asarray(decode_image(base64.b64decode(second_base64)), np.int16)
    return first.shape == second.shape and bool(np.abs(first - second).max() <= _PIXEL_TOLERANCE)


def _are_masks_equivalent(first_base64: str, second_base64: str) -> bool:
    first = np.asarray(decode_mask(base64.b64decode(first_base64)))
    second = np.asarray(decode_mask(base64.b64decode(second_base64)))
    return first.shape == second.shape and bool((first != second).mean() < _MAX_MASK_MISMATCH_FRACTION)
