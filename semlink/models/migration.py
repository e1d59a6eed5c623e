"""Maps the tensor names of format 1 model files and training states to those of format 2."""

from torch import nn

from semlink.tasks.dense.base import DenseTask
from semlink.tasks.dense.layers import DetailNetwork, ResidualConvolution
from semlink.tasks.dense.segmentation import MaskTask
from semlink.tasks.image.analog_code import AnalogCode
from semlink.tasks.image.codec import BlockCodec
from semlink.tasks.image.fast_task import FastImageTask
from semlink.tasks.image.filters import PixelFilter
from semlink.tasks.image.lapped_transform import LappedTransform
from semlink.tasks.labels import ExtensibleLabelTask
from semlink.tasks.pooled import PooledEncoder, PooledTask
from semlink.tasks.retrieval.task import RetrievalTask
from semlink.tasks.text.language_model import BigramModel
from semlink.tasks.text.task import TextTask
from semlink.tasks.vqa.ensemble import MlpEnsemble
from semlink.tasks.vqa.task import BaseVqaTask, VqaTask

_ADAPTER_RENAMES = {"sender": "encoder_adapter", "receiver": "decoder_adapter"}
# Keyed by class, not by task name, so that a plugin's subclasses migrate and its other attributes keep their names.
_ATTRIBUTE_RENAMES: dict[type, dict[str, str]] = {
    PooledEncoder: {"centre": "feature_mean", "spread": "feature_std", "port": "adapter"},
    PooledTask: {"receiver": "decoder_adapter"},
    ExtensibleLabelTask: {
        "sender": "pooled_encoder",
        "recall": "reconstruction_head",
        "class_spread": "class_covariance_root",
    },
    RetrievalTask: {"sender": "pooled_encoder"},
    BaseVqaTask: {"question": "question_encoder", "committee": "ensemble", "guess": "linear_head"},
    VqaTask: {
        "photo": "image_encoder",
        "hint": "question_conditioning",
        "photo_axes": "image_axes",
        "colour_centre": "color_mean",
        "colour_axes": "color_axes",
    },
    MlpEnsemble: {
        "ask": "question_projection",
        "look": "image_projection",
        "mix": "output_projection",
        "spread": "shared_projection",
    },
    DenseTask: {
        **_ADAPTER_RENAMES,
        "centre": "feature_mean",
        "axes": "reconstruction_axes",
        "reduce": "patch_projection",
        "outline": "detail_network",
        "gather": "detail_projection",
        "refine": "refinement_stages",
        "recall": "reconstruction_head",
    },
    DetailNetwork: {"meaning": "feature_projection", "sharpen": "convolutions"},
    ResidualConvolution: {"look": "convolution"},
    MaskTask: {"draft": "auxiliary_head"},
    TextTask: {**_ADAPTER_RENAMES, "bigrams": "language_model"},
    BigramModel: {
        "before": "previous_embeddings",
        "after": "next_embeddings",
        "log_rest": "log_backoff",
        "followers": "successor_ids",
        "follower_counts": "successor_counts",
    },
    FastImageTask: {"code": "codec"},
    BlockCodec: {
        **_ADAPTER_RENAMES,
        "before": "pre_filter",
        "after": "post_filter",
        "analog": "analog_code",
        "hint": "filter_conditioning",
    },
    PixelFilter: {
        "enter": "input_convolution",
        "leave": "output_convolution",
        "phase": "position_embedding",
        "body": "residual_blocks",
    },
    LappedTransform: {"overlap": "analysis_filter", "underlap": "synthesis_filter", "spread": "std"},
    AnalogCode: {
        "tuning": "conditioning_weights",
        "log_turn": "log_frequency",
        "log_warp": "log_companding",
        "flare": "radius_exponent",
        "centre": "center",
    },
}


def migrate_tensor_name(model: nn.Module, name: str) -> str:
    """Return the qualified name in `model` of the tensor that format 1 stores as `name`.

    Unknown attributes keep their names, so that loading the tensor reports them.
    """
    owner: object = model
    attributes = []
    for stored_attribute in name.split("."):
        attribute = _rename_attribute(owner, stored_attribute)
        attributes.append(attribute)
        owner = getattr(owner, attribute, None)
    return ".".join(attributes)


def _rename_attribute(owner: object, attribute: str) -> str:
    for base_class in type(owner).__mro__:
        if attribute in _ATTRIBUTE_RENAMES.get(base_class, {}):
            return _ATTRIBUTE_RENAMES[base_class][attribute]
    return attribute
