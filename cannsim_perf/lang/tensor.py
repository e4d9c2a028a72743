"""The tensor that a kernel computes with. Operations on it are recorded, not run."""

import numbers
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np

from cannsim_perf import dtypes
from cannsim_perf.dtypes import DType, Shape
from cannsim_perf.errors import caller_error
from cannsim_perf.lang import indexing
from cannsim_perf.lang.graph import Scalar, Value, Window, current_graph, is_recording


class Dim(Enum):
    """In an annotation, an axis of any size."""

    STATIC = "STATIC"
    DYNAMIC = "DYNAMIC"


class Tensor:
    """Inside a kernel, a new workspace in global memory. Outside one, an annotation."""

    __slots__ = ("_value", "declared_dtype", "declared_shape")
    __array_ufunc__ = None  # So that `numpy_scalar * tensor` comes to __rmul__.

    def __init__(self, shape: Sequence[Any] | None = None, dtype: DType | None = None, name: str = "") -> None:
        if dtype is not None and not isinstance(dtype, DType):
            raise caller_error(f"found the dtype {dtype!r}, needs one such as pypto.DT_FP32")
        self.declared_shape = shape
        self.declared_dtype = dtype
        self._value: Value | None = None
        if is_recording() and shape:
            graph = current_graph()
            name = name or f"workspace {len(graph.storages) - graph.arguments}"
            sizes = positive_sizes(shape, "the shape of a workspace")
            self._value = graph.add_storage(name, sizes, dtype or dtypes.FP32).whole()

    def __class_getitem__(cls, spec: Any) -> "Tensor":
        return cls(*spec) if isinstance(spec, tuple) else cls(None if spec is Ellipsis else spec)

    @classmethod
    def of(cls, value: Value) -> "Tensor":
        tensor = cls.__new__(cls)
        tensor._value = value
        return tensor

    @property
    def value(self) -> Value:
        if self._value is None:
            raise caller_error("this tensor has no data: a workspace is created inside the kernel, with a shape")
        return self._value

    @property
    def shape(self) -> list[int]:
        return list(self.value.shape)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        raise caller_error(f"Tensor.{name} is not supported")

    def __bool__(self) -> bool:
        raise caller_error("a tensor has no truth value while its kernel is being recorded")

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(self.shape[0]))

    def _refuse(self, *_: object) -> NoReturn:
        raise caller_error("comparisons, @, //, % and ** of tensors are not supported")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> "Tensor":
        return Tensor.of(indexing.select(self.value, key))

    def __setitem__(self, key: Any, given: "Tensor | Scalar") -> None:
        target = self.value
        if not isinstance(target, Window):
            raise caller_error("assigning into a computed tensor is not supported; use a pypto.tensor")
        if isinstance(given, Tensor):
            source = given.value
        else:
            shape = indexing.select(target, key).shape
            source = current_graph().add("dup", (scalar_of(given, target.dtype),), shape, target.dtype).whole()
        if source.dtype is not target.dtype:
            raise caller_error(f"cannot write {source.dtype} to {target.storage.name}, which is {target.dtype}")
        window = indexing.destination(target, key, source.shape)
        current_graph().add("write", (source,), source.shape, source.dtype).target = window

    def __add__(self, other: "Tensor | Scalar") -> "Tensor":
        return elementwise("add", self, other)

    def __radd__(self, other: Scalar) -> "Tensor":
        return elementwise("add", other, self)

    def __sub__(self, other: "Tensor | Scalar") -> "Tensor":
        return elementwise("sub", self, other)

    def __rsub__(self, other: Scalar) -> "Tensor":
        return elementwise("sub", other, self)

    def __mul__(self, other: "Tensor | Scalar") -> "Tensor":
        return elementwise("mul", self, other)

    def __rmul__(self, other: Scalar) -> "Tensor":
        return elementwise("mul", other, self)

    def __truediv__(self, other: "Tensor | Scalar") -> "Tensor":
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Scalar) -> "Tensor":
        return elementwise("div", other, self)

    def __neg__(self) -> "Tensor":
        return elementwise("neg", self)


def elementwise(op: str, *operands: Tensor | Scalar) -> Tensor:
    """Record `op` on tensors of one dtype, which broadcast as in NumPy, and on scalars."""
    values = [each.value for each in operands if isinstance(each, Tensor)]
    if not values:
        raise caller_error(f"{op} needs a tensor")
    dtype, shape = values[0].dtype, values[0].shape
    for other in values[1:]:
        if other.dtype is not dtype:
            raise caller_error(f"{op} found {dtype} and {other.dtype}, needs equal dtypes")
        shape = broadcast(op, shape, other.shape)
    if dtype is dtypes.BOOL or dtype in (*dtypes.FP8, *dtypes.MOVED) or (op == "div" and not dtype.is_float):
        raise caller_error(f"{op} of {dtype} is not supported")
    inputs = tuple(
        with_rank(each.value, len(shape)) if isinstance(each, Tensor) else scalar_of(each, dtype) for each in operands
    )
    return Tensor.of(current_graph().add(op, inputs, shape, dtype).whole())


def broadcast(op: str, first: Shape, second: Shape) -> Shape:
    try:
        return first if first == second else np.broadcast_shapes(first, second)
    except ValueError:
        raise caller_error(f"{op} cannot broadcast the shapes {list(first)} and {list(second)}") from None


def with_rank(value: Value, rank: int) -> Value:
    own = len(value.shape)
    return value if own == rank else value.with_axes((None,) * (rank - own) + tuple(range(own)))


def positive_sizes(sizes: Sequence[Any], what: str) -> Shape:
    if not isinstance(sizes, Sequence) or not all(isinstance(s, int | np.integer) and s > 0 for s in sizes):
        raise caller_error(f"found {sizes!r} for {what}, needs positive integers")
    return tuple(map(int, sizes))


def scalar_of(given: Any, dtype: DType) -> Scalar:
    if not isinstance(given, numbers.Real):
        raise caller_error(f"found {type(given).__name__}, needs a tensor or a number")
    if dtype.is_float:
        return float(given)
    low, high = (0, 1) if dtype is dtypes.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    number: Any = given
    if not (low <= number <= high and number == int(number)):
        raise caller_error(f"the scalar {given} is not a value of {dtype}")
    return int(number)
