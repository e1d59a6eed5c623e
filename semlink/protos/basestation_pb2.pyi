from semlink.protos import wire_pb2 as _wire_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(_message.Message):
    __slots__ = ("offer", "update", "missing_blocks", "error", "error_status", "missing_pushes", "challenge")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    MISSING_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ERROR_STATUS_FIELD_NUMBER: _ClassVar[int]
    MISSING_PUSHES_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    offer: _wire_pb2.Offer
    update: int
    missing_blocks: _containers.RepeatedScalarFieldContainer[int]
    error: str
    error_status: int
    missing_pushes: _containers.RepeatedScalarFieldContainer[str]
    challenge: bytes
    def __init__(self, offer: _Optional[_Union[_wire_pb2.Offer, _Mapping]] = ..., update: _Optional[int] = ..., missing_blocks: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ..., error_status: _Optional[int] = ..., missing_pushes: _Optional[_Iterable[str]] = ..., challenge: _Optional[bytes] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("id", "gallery", "drop_gallery", "synced", "burst", "drop_photos", "identity", "desired")
    ID_FIELD_NUMBER: _ClassVar[int]
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    DROP_GALLERY_FIELD_NUMBER: _ClassVar[int]
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    BURST_FIELD_NUMBER: _ClassVar[int]
    DROP_PHOTOS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    DESIRED_FIELD_NUMBER: _ClassVar[int]
    id: int
    gallery: GalleryChunk
    drop_gallery: str
    synced: Synced
    burst: Burst
    drop_photos: GalleryChunk
    identity: Identity
    desired: DesiredState
    def __init__(self, id: _Optional[int] = ..., gallery: _Optional[_Union[GalleryChunk, _Mapping]] = ..., drop_gallery: _Optional[str] = ..., synced: _Optional[_Union[Synced, _Mapping]] = ..., burst: _Optional[_Union[Burst, _Mapping]] = ..., drop_photos: _Optional[_Union[GalleryChunk, _Mapping]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., desired: _Optional[_Union[DesiredState, _Mapping]] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("public_key", "signature")
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    public_key: str
    signature: bytes
    def __init__(self, public_key: _Optional[str] = ..., signature: _Optional[bytes] = ...) -> None: ...

class DesiredState(_message.Message):
    __slots__ = ("pushes", "error")
    class PushesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    pushes: _containers.ScalarMap[str, str]
    error: str
    def __init__(self, pushes: _Optional[_Mapping[str, str]] = ..., error: _Optional[str] = ...) -> None: ...

class Synced(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GalleryChunk(_message.Message):
    __slots__ = ("name", "ids", "embeddings")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ids: _containers.RepeatedScalarFieldContainer[str]
    embeddings: bytes
    def __init__(self, name: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ..., embeddings: _Optional[bytes] = ...) -> None: ...

class Burst(_message.Message):
    __slots__ = ("transfer", "push", "signal", "complete", "coding", "file_bytes", "blocks")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    CODING_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    transfer: str
    push: str
    signal: _wire_pb2.Equalized
    complete: bool
    coding: Coding
    file_bytes: int
    blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, transfer: _Optional[str] = ..., push: _Optional[str] = ..., signal: _Optional[_Union[_wire_pb2.Equalized, _Mapping]] = ..., complete: _Optional[bool] = ..., coding: _Optional[_Union[Coding, _Mapping]] = ..., file_bytes: _Optional[int] = ..., blocks: _Optional[_Iterable[int]] = ...) -> None: ...

class Coding(_message.Message):
    __slots__ = ("bits_per_symbol", "code_rate")
    BITS_PER_SYMBOL_FIELD_NUMBER: _ClassVar[int]
    CODE_RATE_FIELD_NUMBER: _ClassVar[int]
    bits_per_symbol: int
    code_rate: float
    def __init__(self, bits_per_symbol: _Optional[int] = ..., code_rate: _Optional[float] = ...) -> None: ...
