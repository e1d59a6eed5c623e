"""Marks compute-intensive methods, so that a backend can run them instead of eager PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor, nn

_IS_EAGER = ContextVar("is_eager", default=False)
_IS_EXPORTING = ContextVar("is_exporting", default=False)
_RUNNER_ATTRIBUTE = "_runner"


class GraphSpec(NamedTuple):
    """A method and the options that `compilable` was given for it."""

    method: Callable[..., Tensor]
    fixed_axis_counts: Sequence[int] = ()
    allow_bf16: bool = False
    single_thread: bool = False


class Runner(Protocol):
    """Runs the compilable methods of one module. `arguments` excludes that module."""

    def __call__(self, graph: GraphSpec, arguments: tuple[Any, ...]) -> Tensor: ...


def compilable[Method: Callable[..., Tensor]](
    *fixed_axis_counts: int, allow_bf16: bool = False, single_thread: bool = False
) -> Callable[[Method], Method]:
    """Mark a module's method, from real tensors to one real tensor, that does not branch on their sizes or values.

    The method may also take modules, which must be the same in every call. `fixed_axis_counts` gives, for each tensor
    argument, the number of trailing axes of constant size; the default is 1. `allow_bf16` permits bfloat16 throughout,
    and `single_thread` is for graphs too small to gain from more threads.
    """

    def decorate_method(method: Method) -> Method:
        graph = GraphSpec(method, fixed_axis_counts, allow_bf16, single_thread)

        @wraps(method)
        def dispatch_call(module: nn.Module, *arguments: Any) -> Tensor:
            runner = None if _IS_EAGER.get() or module.training else get_runner(module)
            if runner is None or any(getattr(argument, "requires_grad", False) for argument in arguments):
                return method(module, *arguments)
            return runner(graph, arguments)

        dispatch_call.graph_spec = graph  # type: ignore[attr-defined]
        return cast(Method, dispatch_call)

    return decorate_method


def get_runner(module: nn.Module) -> Runner | None:
    """Return the runner of `module`'s compilable methods, or None if they run eagerly."""
    return vars(module).get(_RUNNER_ATTRIBUTE)


def set_runner(module: nn.Module, runner: Runner | None) -> None:
    vars(module)[_RUNNER_ATTRIBUTE] = runner


def attach_runners(root: nn.Module, create_runner: Callable[[str, nn.Module], Runner]) -> None:
    """Call `create_runner(qualified_name, module)` for each module that has compilable methods and no runner."""
    for name, module in root.named_modules():
        members = (member for base_class in type(module).__mro__ for member in vars(base_class).values())
        if get_runner(module) is None and any(hasattr(member, "graph_spec") for member in members):
            set_runner(module, create_runner(name, module))


@contextmanager
def eager_mode() -> Iterator[None]:
    """Run compilable methods in eager PyTorch, in this thread only."""
    with _IS_EAGER.set(True):
        yield


@contextmanager
def export_mode() -> Iterator[None]:
    """Make `is_exporting` true in this thread only. `torch.compiler.is_exporting` is process-wide."""
    with _IS_EXPORTING.set(True):
        yield


def is_exporting() -> bool:
    return _IS_EXPORTING.get()
