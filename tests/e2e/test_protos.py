"""The .proto files, as the author of a client in another language compiles them."""

import importlib
import subprocess
import sys

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from tests.helpers.inputs import REPOSITORY_ROOT

PROTO_DIRECTORY = REPOSITORY_ROOT / "protos"


def list_definitions(file):
    fields = [
        (message.name, field.name, field.number, field.type, field.type_name)
        for message in file.message_type
        for field in message.field
    ]
    return file.package, fields, list(file.service)


def test_the_protos_compile_from_their_own_directory_to_the_packages_definitions(tmp_path):
    source_paths = sorted(PROTO_DIRECTORY.glob("*.proto"))
    options = [f"-I{PROTO_DIRECTORY}", f"--descriptor_set_out={tmp_path / 'descriptors'}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *source_paths], check=True)
    compiled = {file.name: file for file in FileDescriptorSet.FromString((tmp_path / "descriptors").read_bytes()).file}
    assert "channel.proto" in compiled
    for path in source_paths:
        descriptor = importlib.import_module(f"semlink.protos.{path.stem}_pb2").DESCRIPTOR
        packaged = FileDescriptorProto.FromString(descriptor.serialized_pb)
        assert list_definitions(compiled[path.name]) == list_definitions(packaged)
