"""Generate `semlink/protos/` from the .proto files in this directory. `make protos` runs this.

The sources import each other by bare name, so that `protoc -I protos` compiles them for any language. protoc derives
Python's import paths and the descriptor pool's file names from those names, so this compiles a copy under
`semlink/protos/`. The modules then import from the package, and cannot collide with a user's own `channel.proto`.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCE_DIRECTORY = Path(__file__).resolve().parent
PACKAGE_PATH = "semlink/protos"


def generate_modules(output_directory: Path) -> None:
    """Write the message, stub and type modules to `output_directory / PACKAGE_PATH`."""
    source_paths = sorted(SOURCE_DIRECTORY.glob("*.proto"))
    with TemporaryDirectory() as include_directory:
        staging_directory = Path(include_directory, PACKAGE_PATH)
        staging_directory.mkdir(parents=True)
        for path in source_paths:
            source = path.read_text(encoding="utf-8")
            for imported in source_paths:
                source = source.replace(f'import "{imported.name}"', f'import "{PACKAGE_PATH}/{imported.name}"')
            (staging_directory / path.name).write_text(source, encoding="utf-8")
        outputs = [f"--{generator}_out={output_directory}" for generator in ("python", "pyi", "grpc_python")]
        inputs = [f"{PACKAGE_PATH}/{path.name}" for path in source_paths]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{include_directory}", *outputs, *inputs], check=True
        )


if __name__ == "__main__":
    generate_modules(SOURCE_DIRECTORY.parent)
