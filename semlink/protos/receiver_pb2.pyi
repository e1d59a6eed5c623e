from google.protobuf import empty_pb2 as _empty_pb2
from semlink.protos import wire_pb2 as _wire_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReceivedChunk(_message.Message):
    __slots__ = ("header", "signal", "request_id")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    header: _wire_pb2.Header
    signal: _wire_pb2.Equalized
    request_id: str
    def __init__(self, header: _Optional[_Union[_wire_pb2.Header, _Mapping]] = ..., signal: _Optional[_Union[_wire_pb2.Equalized, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class ReceivedBatch(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[ReceivedChunk]
    def __init__(self, frames: _Optional[_Iterable[_Union[ReceivedChunk, _Mapping]]] = ...) -> None: ...

class AnswerBatch(_message.Message):
    __slots__ = ("outcomes",)
    class Outcome(_message.Message):
        __slots__ = ("answer", "failure")
        ANSWER_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        answer: _wire_pb2.AnswerChunk
        failure: _wire_pb2.Failure
        def __init__(self, answer: _Optional[_Union[_wire_pb2.AnswerChunk, _Mapping]] = ..., failure: _Optional[_Union[_wire_pb2.Failure, _Mapping]] = ...) -> None: ...
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[AnswerBatch.Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[AnswerBatch.Outcome, _Mapping]]] = ...) -> None: ...
