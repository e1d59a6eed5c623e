from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Header(_message.Message):
    __slots__ = ("task", "rate", "shape", "model", "gallery", "tuned_snr_db")
    TASK_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    TUNED_SNR_DB_FIELD_NUMBER: _ClassVar[int]
    task: str
    rate: float
    shape: _containers.RepeatedScalarFieldContainer[int]
    model: str
    gallery: str
    tuned_snr_db: int
    def __init__(self, task: _Optional[str] = ..., rate: _Optional[float] = ..., shape: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., gallery: _Optional[str] = ..., tuned_snr_db: _Optional[int] = ...) -> None: ...

class Equalized(_message.Message):
    __slots__ = ("samples", "snr")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SNR_FIELD_NUMBER: _ClassVar[int]
    samples: bytes
    snr: bytes
    def __init__(self, samples: _Optional[bytes] = ..., snr: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("receiver", "model", "tasks_json", "components", "synced", "sequence")
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TASKS_JSON_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    receiver: str
    model: str
    tasks_json: str
    components: _containers.RepeatedCompositeFieldContainer[Installed]
    synced: bool
    sequence: int
    def __init__(self, receiver: _Optional[str] = ..., model: _Optional[str] = ..., tasks_json: _Optional[str] = ..., components: _Optional[_Iterable[_Union[Installed, _Mapping]]] = ..., synced: _Optional[bool] = ..., sequence: _Optional[int] = ...) -> None: ...

class Installed(_message.Message):
    __slots__ = ("name", "push", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    push: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., push: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class AnswerChunk(_message.Message):
    __slots__ = ("result_json", "exit_layer", "components", "decode_ms")
    RESULT_JSON_FIELD_NUMBER: _ClassVar[int]
    EXIT_LAYER_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    result_json: bytes
    exit_layer: int
    components: _containers.RepeatedScalarFieldContainer[str]
    decode_ms: float
    def __init__(self, result_json: _Optional[bytes] = ..., exit_layer: _Optional[int] = ..., components: _Optional[_Iterable[str]] = ..., decode_ms: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("status", "detail", "code", "parameter")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    status: int
    detail: str
    code: str
    parameter: str
    def __init__(self, status: _Optional[int] = ..., detail: _Optional[str] = ..., code: _Optional[str] = ..., parameter: _Optional[str] = ...) -> None: ...
