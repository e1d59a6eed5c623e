from google.protobuf import struct_pb2 as _struct_pb2
from semlink.protos import wire_pb2 as _wire_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SentChunk(_message.Message):
    __slots__ = ("samples", "settings", "seed", "header", "receiver", "settings_json", "request_id")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    samples: bytes
    settings: _struct_pb2.Struct
    seed: int
    header: _wire_pb2.Header
    receiver: str
    settings_json: str
    request_id: str
    def __init__(self, samples: _Optional[bytes] = ..., settings: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., seed: _Optional[int] = ..., header: _Optional[_Union[_wire_pb2.Header, _Mapping]] = ..., receiver: _Optional[str] = ..., settings_json: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("settings", "seed", "measured", "channel_ms", "settings_json", "measured_json")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_MS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    MEASURED_JSON_FIELD_NUMBER: _ClassVar[int]
    settings: _struct_pb2.Struct
    seed: int
    measured: _struct_pb2.Struct
    channel_ms: float
    settings_json: str
    measured_json: str
    def __init__(self, settings: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., seed: _Optional[int] = ..., measured: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., channel_ms: _Optional[float] = ..., settings_json: _Optional[str] = ..., measured_json: _Optional[str] = ...) -> None: ...

class AppliedChunk(_message.Message):
    __slots__ = ("signal", "report")
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    signal: _wire_pb2.Equalized
    report: Report
    def __init__(self, signal: _Optional[_Union[_wire_pb2.Equalized, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class DeliveryChunk(_message.Message):
    __slots__ = ("answer", "report", "receiver", "failure")
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    answer: _wire_pb2.AnswerChunk
    report: Report
    receiver: str
    failure: _wire_pb2.Failure
    def __init__(self, answer: _Optional[_Union[_wire_pb2.AnswerChunk, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., receiver: _Optional[str] = ..., failure: _Optional[_Union[_wire_pb2.Failure, _Mapping]] = ...) -> None: ...

class SentBatch(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[SentChunk]
    def __init__(self, frames: _Optional[_Iterable[_Union[SentChunk, _Mapping]]] = ...) -> None: ...

class DeliveryBatch(_message.Message):
    __slots__ = ("deliveries",)
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    deliveries: _containers.RepeatedCompositeFieldContainer[DeliveryChunk]
    def __init__(self, deliveries: _Optional[_Iterable[_Union[DeliveryChunk, _Mapping]]] = ...) -> None: ...

class ReceiverName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...
