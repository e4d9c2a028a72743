"""`pypto.frontend.jit`: a Python function as a kernel that can be recorded for given tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cannsim_perf.dtypes import DType, Shape
from cannsim_perf.errors import InputError, caller_error, suggest
from cannsim_perf.lang.graph import Graph, is_recording, recording
from cannsim_perf.lang.tensor import Tensor

# The debug options only make PyPTO write more files; they change neither values nor time.
_OPTIONS = {
    "pass_options": ("auto_mix_partition",),
    "debug_options": ("runtime_debug_mode", "compile_debug_mode"),
    "host_options": (),
    "codegen_options": (),
    "runtime_options": (),
    "verify_options": (),
}


class TensorType(NamedTuple):
    """`first` is the position of the first argument that is this same tensor, if it is passed twice."""

    shape: Shape
    dtype: DType
    first: int | None = None


class JitKernel:
    def __init__(self, function: Callable[..., Any], auto_mix: bool) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.site = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self.auto_mix = auto_mix

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_recording():
            raise caller_error(f"{self.name} cannot be called directly; name it in a scenario's `kernel`")
        return self.function(*args, **kwargs)

    def record(self, tensors: Sequence[TensorType], attributes: Mapping[str, Any]) -> Graph:
        """Run the function on symbolic tensors. Its own exceptions pass through as they are."""
        signature = inspect.signature(self.function, eval_str=True)
        parameters = signature.parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            for name in attributes.keys() - parameters.keys():
                raise InputError(f"{self.name} has no parameter '{name}'; {suggest(name, parameters)}")
        try:
            signature.bind(*tensors, **attributes)
        except TypeError as error:
            given = f"{len(tensors)} tensors and {len(attributes)} attributes"
            raise InputError(f"{self.name}({', '.join(parameters)}) cannot take {given}: {error}") from None
        graph = Graph(self.name, self.auto_mix, arguments=len(tensors))
        named = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        for surplus in named[: len(tensors)]:
            if isinstance(surplus.default, int | float | str | tuple | list):
                raise InputError(f"{self.name} is given {len(tensors)} tensors, and its {surplus.name} is no tensor")
        for index, tensor in enumerate(tensors):
            name = named[index].name if index < len(named) else f"argument {index}"
            if index < len(named):
                self._check(name, named[index].annotation, tensor)
            graph.add_storage(name, tensor.shape, tensor.dtype)
        storages = [graph.storages[index if each.first is None else each.first] for index, each in enumerate(tensors)]
        with recording(graph):
            returned = self.function(*[Tensor.of(storage.whole()) for storage in storages], **attributes)
        if returned is not None:
            raise InputError(f"{self.site}: {self.name} returns a value; write results with `out[:] = value`")
        return graph

    def _check(self, name: str, annotation: Any, tensor: TensorType) -> None:
        what = f"{self.site}: the argument {name} of {self.name}"
        if 0 in tensor.shape or not tensor.shape:
            raise InputError(f"{what} has the shape {list(tensor.shape)}, needs at least one axis and element")
        if not isinstance(annotation, Tensor):
            return
        if annotation.declared_dtype not in (None, tensor.dtype):
            raise InputError(f"{what} is {tensor.dtype}, but is annotated {annotation.declared_dtype}")
        declared = list(annotation.declared_shape or [...])
        if ... in declared:
            at = declared.index(...)
            declared[at : at + 1] = [...] * (len(tensor.shape) - len(declared) + 1)
        if len(declared) != len(tensor.shape) or any(
            isinstance(want, int) and want != size for want, size in zip(declared, tensor.shape, strict=True)
        ):
            wanted = ", ".join(str(getattr(each, "name", each)) for each in annotation.declared_shape or ())
            raise InputError(f"{what} has the shape {list(tensor.shape)}, but is annotated [{wanted}]")


def jit(function: Callable[..., Any] | None = None, /, **options: Mapping[str, Any] | None) -> Any:
    """The decorator, bare or with PyPTO's dictionaries of options."""
    for group, given in options.items():
        if group not in _OPTIONS:
            raise caller_error(f"jit has no argument '{group}'; {suggest(group, _OPTIONS)}")
        for name in given or ():
            if name not in _OPTIONS[group]:
                raise caller_error(f"the option {group}['{name}'] is not supported")
    auto_mix = (options.get("pass_options") or {}).get("auto_mix_partition", 0)
    if auto_mix not in (0, 1):
        raise caller_error(f"found {auto_mix!r} for auto_mix_partition, needs 0 or 1")
    decorate = functools.partial(JitKernel, auto_mix=bool(auto_mix))
    return decorate if function is None else decorate(function)
