"""Runs compilable methods as OpenVINO graphs, exported from their PyTorch definitions, or on a GPU."""

import copy
import mmap
import sys
import threading
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from semlink.runtime.compile import GraphSpec, attach_runners, get_runner
from semlink.runtime.export import export_graph, get_input_shapes
from semlink.runtime.graph_cache import CHECKSUM_BYTES, map_blob, prepare_graph_directory, write_blob
from semlink.runtime.precision import has_bfloat16
from semlink.settings import Settings


def attach_backend(root: nn.Module, settings: Settings, digest: str | None = None) -> None:
    """Run the compilable methods under `root` on `settings.engine`. The weights must not change afterward.

    If `digest` identifies those weights, compiled graphs are stored in the cache directory.
    """
    if uses_openvino(settings):
        directory = prepare_graph_directory(settings, digest) if digest else None
        attach_runners(root, lambda name, module: _OpenVinoRunner(module, directory, name or "root"))
    elif settings.engine != "torch":
        attach_runners(root, lambda _, module: DeviceRunner(module, torch.device("cuda")))


def uses_openvino(settings: Settings) -> bool:
    return settings.engine == "openvino" or (settings.engine == "auto" and not torch.cuda.is_available())


def unload_graphs(root: nn.Module) -> None:
    """Free the compiled graphs under `root`. Each is loaded again on its next call."""
    for module in root.modules():
        runner = get_runner(module)
        if isinstance(runner, _OpenVinoRunner):
            runner.loaded_graphs.clear()


class DeviceRunner:
    """Runs one module's methods in PyTorch on `device`. Each module is copied there on first use."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._copies: dict[nn.Module, nn.Module] = {}

    def __call__(self, graph: GraphSpec, arguments: tuple[Any, ...]) -> Tensor:
        return graph.method(*map(self._move_to_device, (self._module, *arguments))).cpu()

    def _move_to_device(self, argument: nn.Module | Tensor) -> nn.Module | Tensor:
        if isinstance(argument, Tensor):
            return argument.to(self._device)
        if argument not in self._copies:
            # The memo replaces each runner with None, so that the copy runs eagerly.
            memo = {id(runner): None for runner in map(get_runner, argument.modules()) if runner is not None}
            self._copies[argument] = copy.deepcopy(argument, memo).to(self._device)
        return self._copies[argument]


@dataclass(frozen=True)
class _LoadedGraph:
    request: Any
    mapping: mmap.mmap | None = None  # The cached blob that backs the weights, if the graph was imported from one.


class _OpenVinoRunner:
    """Runs one module's graphs. Each is compiled on first use, unless `cache_directory` has a valid blob for it."""

    def __init__(self, module: nn.Module, cache_directory: Path | None, module_name: str) -> None:
        self._module = module
        self._cache_directory = cache_directory
        self._module_name = module_name
        self._lock = threading.Lock()
        self.loaded_graphs: dict[GraphSpec, _LoadedGraph] = {}

    def __call__(self, graph: GraphSpec, arguments: tuple[Any, ...]) -> Tensor:
        inputs = [argument.contiguous().numpy() for argument in arguments if isinstance(argument, Tensor)]
        with self._lock:
            loaded = self.loaded_graphs.get(graph)
            is_first_call = loaded is None
            if loaded is None:
                loaded = self._load_graph(graph, arguments)
                self.loaded_graphs[graph] = loaded
            for index, array in enumerate(inputs):
                loaded.request.set_input_tensor(index, _import_openvino().Tensor(array))
            loaded.request.infer(share_outputs=True)
            if is_first_call and loaded.mapping and sys.platform == "linux":
                loaded.mapping.madvise(mmap.MADV_DONTNEED)  # The first inference has repacked the weights.
            return torch.from_numpy(loaded.request.get_output_tensor().data.copy())

    def _load_graph(self, graph: GraphSpec, arguments: tuple[Any, ...]) -> _LoadedGraph:
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if graph.allow_bf16 and has_bfloat16() else "dynamic",
            "INFERENCE_NUM_THREADS": 1 if graph.single_thread else 0,
            "ENABLE_CPU_PINNING": False,
        }
        filename = f"{self._module_name}.{graph.method.__name__}.blob"
        path = self._cache_directory / filename if self._cache_directory else None
        mapping = map_blob(path) if path else None
        if mapping:
            blob = _import_openvino().Tensor(np.frombuffer(mapping, np.uint8)[:-CHECKSUM_BYTES], shared_memory=True)
            return _LoadedGraph(_get_core().import_model(blob, "CPU", options).create_infer_request(), mapping)
        compiled = _get_core().compile_model(_convert_graph(self._module, graph, arguments), "CPU", options)
        if path:
            write_blob(path, compiled.export_model().getvalue())
        return _LoadedGraph(compiled.create_infer_request())


def _convert_graph(module: nn.Module, graph: GraphSpec, arguments: tuple[Any, ...]) -> Any:
    """Return the method as an OpenVINO model."""
    convert_program = partial(_import_openvino().convert_model, input=get_input_shapes(graph, arguments))
    try:
        with export_graph(module, graph, arguments) as program:
            return convert_program(program)
    except _import_openvino().frontend.OpConversionFailure:
        # A plugin's task may use an operator that OpenVINO lacks, such as `mT`. Decomposition is not the default
        # because it splits attention and linear layers into slower primitives.
        with export_graph(module, graph, arguments, decompose=True) as program:
            return convert_program(program)


@cache
def _import_openvino() -> Any:
    # Importing OpenVINO sends telemetry to Intel, unless this module cannot be found.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def _get_core() -> Any:
    return _import_openvino().Core()
