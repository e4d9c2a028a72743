"""What `tensor[...]` selects, for reading and for assignment."""

import operator
from typing import Any

from cannsim_perf.dtypes import Shape
from cannsim_perf.errors import caller_error
from cannsim_perf.lang.graph import Value, Window


def select(value: Value, key: Any) -> Value:
    """As in NumPy: slices are clipped to the tensor, and an integer drops its axis."""
    shape = value.shape
    starts, sizes, kept = [], [], []
    for axis, (item, size) in enumerate(zip(_per_axis(key, shape), shape, strict=True)):
        if isinstance(item, slice):
            start, stop, _ = item.indices(size)
            if stop <= start:
                raise caller_error(f"{start}:{stop} selects nothing of axis {axis}, which has {size} elements")
            kept.append(axis)
        else:
            start, stop = item, item + 1
        starts.append(start)
        sizes.append(stop - start)
    if not kept:
        raise caller_error("reading one element as a scalar is not supported; use slices of one element")
    part = value.part(tuple(starts), tuple(sizes))
    return part if len(kept) == len(shape) else part.with_axes(tuple(kept))


def destination(target: Window, key: Any, shape: Shape) -> Window:
    """Where `target[key] = value` puts a value of `shape`.

    As in PyPTO, the value's shape gives the extent. A slice gives only the start, or else the end.
    """
    items = _per_axis(key, target.shape)
    sliced = tuple(axis for axis, item in enumerate(items) if isinstance(item, slice))
    if len(shape) not in (len(items), len(sliced)):
        raise caller_error(f"cannot assign a value of shape {list(shape)} to {len(sliced)} sliced axes")
    axes = sliced if len(shape) == len(sliced) else tuple(range(len(items)))
    extents = dict(zip(axes, shape, strict=True))
    starts = []
    for axis, (item, room) in enumerate(zip(items, target.shape, strict=True)):
        size = extents.get(axis, 1)
        if isinstance(item, slice):
            start, stop, _ = item.indices(room)
            start = stop - size if item.start is None and item.stop is not None else start
        else:
            start = item
        if start < 0 or start + size > room:
            raise caller_error(
                f"a value of shape {list(shape)} would cover {start}:{start + size} of axis {axis}, "
                f"but {target.storage.name} has {room} elements there"
            )
        starts.append(start)
    return target.part(tuple(starts), tuple(extents.get(axis, 1) for axis in range(len(items)))).with_axes(axes)


def _per_axis(key: Any, shape: Shape) -> list[slice | int]:
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((index for index, item in enumerate(items) if item is Ellipsis), len(items))
    del items[at : at + 1]
    if len(items) > len(shape):
        raise caller_error(f"{len(items)} indices are too many for a tensor of shape {list(shape)}")
    items[at:at] = [slice(None)] * (len(shape) - len(items))
    for axis, (item, size) in enumerate(zip(items, shape, strict=True)):
        for bound in (item.start, item.stop) if isinstance(item, slice) else (item,):
            if not hasattr(bound, "__index__") and (bound is not None or item is None):
                raise caller_error(f"found the index {bound!r} on axis {axis}, needs an integer or a slice")
        if not isinstance(item, slice):
            if not -size <= operator.index(item) < size:
                raise caller_error(f"index {item} is outside axis {axis}, which has {size} elements")
            items[axis] = operator.index(item) % size
        elif item.step not in (None, 1):
            raise caller_error(f"a slice with step {item.step} is not supported")
    return items
