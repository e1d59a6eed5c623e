"""The entry point of a service's process: `python -m semlink.serving SERVICE`."""

import sys
from importlib import import_module

from semlink.serving.lifecycle import run_service

if __name__ == "__main__":
    service_name = sys.argv[1]
    run_service(service_name, import_module(f"semlink_{service_name}.service").serve)
