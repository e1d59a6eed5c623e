"""Exports a `@compilable` method with `torch.export`, for inputs of any size."""

import linecache
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from semlink.errors import SemlinkError
from semlink.runtime.compile import GraphSpec, eager_mode, export_mode
from semlink.runtime.precision import ExplicitAutocast, has_bfloat16

DYNAMIC = -1
# torch.export specializes sizes 0 and 1, derived ones included, such as the number of borders between blocks.
_MIN_EXAMPLE_SIZE = 4
_RETRY_OFFSET = 3
_EXPORT_LOCK = threading.Lock()  # torch.export uses process-wide state.


def get_input_shapes(graph: GraphSpec, arguments: tuple[Any, ...]) -> list[list[int]]:
    """Return the shape of each tensor in `arguments`, with `DYNAMIC` for each axis whose size may change."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return [
        [DYNAMIC] * (tensor.ndim - fixed_count) + list(tensor.shape[tensor.ndim - fixed_count :])
        for tensor, fixed_count in zip(tensors, graph.fixed_axis_counts or [1] * len(tensors), strict=True)
    ]


@contextmanager
def export_graph(
    module: nn.Module, graph: GraphSpec, arguments: tuple[Any, ...], *, decompose: bool = False
) -> Iterator[ExportedProgram]:
    """Yield a program from the tensors in `arguments` to the method's output, with the weights as constants.

    With `decompose`, the program uses only core ATen operators.
    """

    # The modules stay in this closure. torch.export replaces a submodule's parameters with fake tensors while it runs,
    # which would break other threads that use them.
    def call_method(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        inputs = [next(remaining) if isinstance(argument, Tensor) else argument for argument in arguments]
        # With the casts, the graph stores its weights in bfloat16 and needs no converted copy.
        with ExplicitAutocast() if graph.allow_bf16 and has_bfloat16() else nullcontext():
            return graph.method(module, *inputs)

    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    shapes = get_input_shapes(graph, arguments)
    dynamic_axes = tuple({axis: Dim.DYNAMIC for axis, size in enumerate(shape) if size == DYNAMIC} for shape in shapes)
    with _EXPORT_LOCK, torch.inference_mode(False), torch.no_grad(), eager_mode():
        call_method(*tensors)  # Lazy initialization must run on real tensors.
        # An example size that happens to equal a constant or another size can be specialized with no error,
        # so the second attempt has other sizes.
        for offset in (0, _RETRY_OFFSET):
            examples = tuple(_make_example(*pair, offset) for pair in zip(tensors, shapes, strict=True))
            with export_mode():
                program = torch.export.export(_Function(call_method), examples, dynamic_shapes=(dynamic_axes,))
            try:
                if decompose:
                    program = program.run_decompositions()
                if _has_dynamic_inputs(program, shapes):
                    yield program
                    return
            finally:
                _free_export_state(program)
    raise SemlinkError(f"{graph.method.__qualname__} cannot be exported: it depends on an input size in {shapes}")


def _has_dynamic_inputs(program: ExportedProgram, shapes: list[list[int]]) -> bool:
    """Return whether each input of `program` has a distinct symbolic size for each `DYNAMIC` axis in `shapes`."""
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    return all(
        len({str(size) for size in tensor.shape if not str(size).isdigit()}) == shape.count(DYNAMIC)
        for tensor, shape in zip(inputs, shapes, strict=True)
    )


def _free_export_state(program: ExportedProgram) -> None:
    """Free what PyTorch would keep of `program` until exit, which is about 0.6 MB for each pushed component."""
    with suppress(AttributeError):  # This is private state, and a PyTorch that renames it must still export.
        # Unbounded method caches refer to the shape environment, and it is in reference cycles through C++.
        environment = next(iter(program.graph.nodes)).meta["val"].fake_mode.shape_env
        for member in vars(type(environment)).values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()
        vars(environment).clear()
        sources = torch.fx.graph_module._loader.eval_cache  # Generated source code, kept for tracebacks.
        while sources:
            linecache.cache.pop(sources.popitem()[0], None)


def _make_example(tensor: Tensor, shape: list[int], offset: int) -> Tensor:
    """Return a tensor like `tensor`. Dynamic axis i has at least `_MIN_EXAMPLE_SIZE` elements, plus (i + 1)·offset."""
    sizes = [
        max(size, _MIN_EXAMPLE_SIZE) + (axis + 1) * offset if shape[axis] == DYNAMIC else size
        for axis, size in enumerate(tensor.shape)
    ]
    return torch.zeros(sizes, dtype=tensor.dtype)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)
