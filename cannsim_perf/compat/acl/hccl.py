"""HCCL's C functions. A refusal of any kind comes back as an HcclResult."""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import simpy

from cannsim_perf import dtypes
from cannsim_perf.comm import settings as hccl_settings
from cannsim_perf.comm.calls import REDUCTIONS, Call, HcclError, HcclResult, packed, reach
from cannsim_perf.comm.communicator import Group
from cannsim_perf.comm.settings import Settings
from cannsim_perf.compat.acl.registry import export
from cannsim_perf.compat.acl.state import AclState
from cannsim_perf.dtypes import DType, Shape
from cannsim_perf.errors import InputError, suggest
from cannsim_perf.runtime.buffers import Region
from cannsim_perf.runtime.codes import AclError, Code
from cannsim_perf.runtime.memory import host_bytes

# By HcclDataType.
_NAMES = "int8 int16 int32 fp16 fp32 int64 uint64 uint8 uint16 uint32 fp64 bf16 - - hif8 fp8e4m3 fp8e5m2 fp8e8m0"
_DTYPES = {code: dtypes.parse_dtype(name) for code, name in enumerate(_NAMES.split()) if name != "-"}
_ROOT_INFO_BYTES, _NAME_BYTES, _NOT_SET = 4108, 128, 0xFFFF_FFFF
# The start of HcclCommConfig: its buffer size, deterministic flag, name and expansion mode.
_CONFIG = struct.Struct("<24xII128s128xI")
_CONFIG_MODES = (None, "HOST", "AI_CPU", "AIV")
# The start of HcclA5OpResParam: rankId, rankDim and winSize. The addresses of windowsIn and windowsOut follow.
_CONTEXT, _LISTED_WINDOWS = struct.Struct("<16xIIQ"), 64


class _Comm(NamedTuple):
    group: Group
    rank: int


@dataclass
class _Gathering:
    """The threads that create one communicator."""

    size: int
    complete: simpy.Event
    configs: list[tuple[Settings, str]] = field(default_factory=list)
    devices: dict[int, int] = field(default_factory=dict)


def _hccl(name: str, signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(body)
        def translated(*arguments: Any) -> Any:
            try:
                return body(*arguments)
            except InputError as error:
                raise HcclError(HcclResult.E_PARA, str(error)) from None
            except AclError as error:
                known = {Code.INVALID_PARAM: HcclResult.E_PTR, Code.PARAM_INVALID: HcclResult.E_PARA}
                raise HcclError(known.get(Code(error.code), HcclResult.E_RUNTIME), error.explanation) from None

        export(name, signature, f"hccl.{name}")(translated)
        return body

    return register


def _configured(state: AclState, config: int) -> tuple[Settings, str]:
    """With any name. The program's HcclCommConfig outranks `exec`'s settings, which outrank the environment."""
    runtime, name = state.runtime, ""
    chosen: Settings = replace(hccl_settings.from_environment(os.environ), **state.hccl_settings)
    for variable in sorted(
        each for each in os.environ if each.startswith("HCCL_") and each not in hccl_settings.VARIABLES
    ):
        runtime.ledger.notes[f"{variable} is not modelled"] = None
    if config:
        size, deterministic, raw, mode = _CONFIG.unpack(host_bytes(config, _CONFIG.size))
        if mode != _NOT_SET and mode >= len(_CONFIG_MODES):
            raise HcclError(HcclResult.E_NOT_SUPPORT, f"the hcclOpExpansionMode {mode} is not supported")
        name = raw.partition(b"\0")[0].decode(errors="replace")
        chosen = replace(
            chosen,
            buffer_mb=chosen.buffer_mb if size in (0, _NOT_SET) else size,
            deterministic=chosen.deterministic if deterministic == _NOT_SET else bool(deterministic),
            mode=(mode != _NOT_SET and _CONFIG_MODES[mode]) or chosen.mode,
        )
    return chosen, name


def _group(state: AclState, devices: list[int], configs: list[tuple[Settings, str]]) -> Group:
    settings, name = configs[0]
    for other, _ in configs:
        if other != settings:
            raise HcclError(HcclResult.E_PARA, f"the ranks' configurations differ: {settings} and {other}")
    return Group(state.runtime, devices, settings, name or state.runtime.new_name("communicator"))


def _gather(state: AclState, key: object, size: int, rank: int, config: int) -> int:
    """Blocks until every rank's thread has called."""
    engine, device = state.runtime.world.engine, state.context().device
    gathering = state.kept.setdefault(key, _Gathering(size, engine.event()))
    if gathering.size != size or not 0 <= rank < size or rank in gathering.devices:
        raise HcclError(
            HcclResult.E_PARA,
            f"rank {rank} of {size} does not fit the ranks {sorted(gathering.devices)} of {gathering.size}",
        )
    gathering.configs.append(_configured(state, config))
    gathering.devices[rank] = device
    if len(gathering.devices) == size:
        del state.kept[key]
        try:
            gathering.complete.succeed(
                _group(state, [gathering.devices[each] for each in range(size)], gathering.configs)
            )
        except (InputError, HcclError) as error:
            gathering.complete.succeed(error)
    absent = set(range(size))
    state.runtime.hosts.wait(
        "create a communicator", gathering.complete, lambda: f"ranks {sorted(absent - set(gathering.devices))} to join"
    )
    if isinstance(made := gathering.complete.value, Exception):
        raise made
    assert isinstance(made, Group)
    return state.add(_Comm(made, rank))


@_hccl("HcclCommInitAll", "uint ptr ptr")
def init_all(state: AclState, count: int, devices: int, handles: int) -> None:
    out = host_bytes(handles, 8 * count).view(np.uint64)
    group = _group(state, host_bytes(devices, 4 * count).view(np.int32).tolist(), [_configured(state, 0)])
    out[...] = [state.add(_Comm(group, rank)) for rank in range(count)]


@_hccl("HcclGetRootInfo", "ptr")
def root_info(state: AclState, address: int) -> None:
    text = state.runtime.new_name("root info").encode().ljust(_ROOT_INFO_BYTES, b"\0")
    host_bytes(address, _ROOT_INFO_BYTES)[...] = memoryview(text)


@_hccl("HcclCommInitRootInfo", "uint ptr uint out:ptr")
@_hccl("HcclCommInitRootInfoConfig", "uint ptr uint ptr out:ptr")
def init_by_root_info(state: AclState, size: int, address: int, rank: int, config: int = 0) -> int:
    text = bytes(host_bytes(address, _ROOT_INFO_BYTES))
    if not text.startswith(b"root info"):
        raise HcclError(HcclResult.E_PARA, "the root info does not come from HcclGetRootInfo")
    return _gather(state, text, size, rank, config)


@_hccl("HcclCreateSubCommConfig", "ptr uint ptr uint64 uint ptr out:ptr")
def create_subgroup(state: AclState, parent: int, size: int, ranks: int, number: int, rank: int, config: int) -> int:
    comm = _comm(state, int(host_bytes(parent, 8).view(np.uint64)[0]))
    members = tuple(host_bytes(ranks, 4 * size).view(np.uint32).tolist())
    if members[rank : rank + 1] != (comm.rank,):
        raise HcclError(HcclResult.E_PARA, f"rank {comm.rank} is not at position {rank} of {list(members)}")
    return _gather(state, (comm.group, number, members), size, rank, config)


def _comm(state: AclState, handle: int) -> _Comm:
    return state.get(handle, _Comm, "communicator")


@_hccl("HcclCommDestroy", "ptr")
def destroy(state: AclState, handle: int) -> None:
    group, rank = _comm(state, handle)
    group.release(rank, state.runtime.hosts.current.accessor(state.what()))
    state.drop(handle)


@_hccl("HcclGetCommName", "ptr ptr")
def comm_name(state: AclState, handle: int, address: int) -> None:
    name = _comm(state, handle).group.name.encode()[: _NAME_BYTES - 1] + b"\0"
    host_bytes(address, len(name))[...] = memoryview(name)


@_hccl("HcomGetCommHandleByGroup", "text out:ptr")
def comm_by_name(state: AclState, name: str | None) -> int:
    """That of the current device."""
    device = state.context().device
    own = {comm.group.name: at for at, comm in state.each(_Comm) if comm.group.devices[comm.rank] == device}
    if name not in own:
        raise HcclError(HcclResult.E_PARA, f"device {device} has no communicator '{name}'; {suggest(name or '', own)}")
    return own[name]


@_hccl("HcclAllocComResourceByTiling", "ptr ptr ptr out:ptr")
def allocate_windows(state: AclState, handle: int, stream: int, tiling: int) -> int:
    """The tiling is not read: HCCL_BUFFSIZE alone sizes the windows."""
    (group, rank), memory = _comm(state, handle), state.runtime.memory
    if not stream:
        raise HcclError(HcclResult.E_PTR, "the stream is null")
    host_bytes(tiling, 1)
    if state.stream(stream).queue.hardware.index != group.devices[rank]:
        raise HcclError(HcclResult.E_PARA, f"rank {rank} needs a stream of device {group.devices[rank]}")
    state.spend("host.malloc_us")
    context = group.context(rank)
    raw = context.backed(0, context.nbytes)
    _CONTEXT.pack_into(raw.data, 0, rank, len(context.windows), context.windows[0][0].nbytes)
    listed = [[memory.lend(window) for window in pair] for pair in context.windows[:_LISTED_WINDOWS]]
    np.ndarray((2, _LISTED_WINDOWS), np.uint64, raw, _CONTEXT.size)[:, : len(listed)] = np.transpose(listed)
    return memory.lend(context)


@_hccl("HcclGetRankSize", "ptr out:uint")
def rank_size(state: AclState, handle: int) -> int:
    return len(_comm(state, handle).group.devices)


@_hccl("HcclGetRankId", "ptr out:uint")
def rank_id(state: AclState, handle: int) -> int:
    return _comm(state, handle).rank


def _dtype(*codes: int) -> DType:
    if len(set(codes)) > 1 or codes[0] not in _DTYPES:
        raise HcclError(
            HcclResult.E_PARA if len(set(codes)) > 1 else HcclResult.E_NOT_SUPPORT,
            f"found the data types {list(codes)}",
        )
    return _DTYPES[codes[0]]


def _reduction(code: int) -> str:
    if code not in range(len(REDUCTIONS)):
        raise HcclError(HcclResult.E_PARA, f"no reduction is {code}")
    return REDUCTIONS[code]


def _per_rank(state: AclState, handle: int, address: int) -> Shape:
    return tuple(host_bytes(address, 8 * rank_size(state, handle)).view(np.uint64).tolist())


def _equal_parts(state: AclState, handle: int, count: int) -> tuple[Shape, Shape]:
    counts = (count,) * rank_size(state, handle)
    return counts, packed(counts)


def _submit(state: AclState, handle: int, stream: int, call: Call, source: int, out: int) -> None:
    (group, rank), regions = _comm(state, handle), []
    if not stream:
        raise HcclError(HcclResult.E_PTR, "the stream is null")
    on, device = state.stream(stream), group.devices[rank]
    for address, parts in ((source, call.reads(rank)), (out, call.writes(rank))):
        region: Region | None = None
        if nbytes := reach(parts) * call.dtype.itemsize:
            region = state.runtime.memory.region(address, nbytes, state.what())
        if on.queue.hardware.index != device or (region and not (region.on_device and region.block.device == device)):
            raise HcclError(HcclResult.E_PARA, f"rank {rank} needs its stream and its buffers on device {device}")
        regions.append(region)
    on.submit(
        group.work(rank, state.calling[state.runtime.hosts.current], call, regions[0], regions[1])[0], state.site()
    )


@_hccl("HcclAllReduce", "ptr ptr uint64 int int ptr ptr")
def all_reduce(state: AclState, source: int, out: int, count: int, dtype: int, op: int, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("all_reduce", _dtype(dtype), (count,), reduce=_reduction(op)), source, out)


@_hccl("HcclReduce", "ptr ptr uint64 int int uint ptr ptr")
def reduce(
    state: AclState, source: int, out: int, count: int, dtype: int, op: int, root: int, comm: int, stream: int
) -> None:
    _submit(state, comm, stream, Call("reduce", _dtype(dtype), (count,), (), _reduction(op), root), source, out)


@_hccl("HcclBroadcast", "ptr uint64 int uint ptr ptr")
def broadcast(state: AclState, buffer: int, count: int, dtype: int, root: int, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("broadcast", _dtype(dtype), (count,), root=root), buffer, buffer)


@_hccl("HcclScatter", "ptr ptr uint64 int uint ptr ptr")
def scatter(state: AclState, source: int, out: int, count: int, dtype: int, root: int, comm: int, stream: int) -> None:
    _submit(
        state, comm, stream, Call("scatter", _dtype(dtype), *_equal_parts(state, comm, count), root=root), source, out
    )


@_hccl("HcclAllGather", "ptr ptr uint64 int ptr ptr")
def all_gather(state: AclState, source: int, out: int, count: int, dtype: int, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("all_gather", _dtype(dtype), *_equal_parts(state, comm, count)), source, out)


@_hccl("HcclReduceScatter", "ptr ptr uint64 int int ptr ptr")
def reduce_scatter(
    state: AclState, source: int, out: int, count: int, dtype: int, op: int, comm: int, stream: int
) -> None:
    call = Call("reduce_scatter", _dtype(dtype), *_equal_parts(state, comm, count), _reduction(op))
    _submit(state, comm, stream, call, source, out)


def _uneven_parts(state: AclState, comm: int, counts: int, offsets: int, own: int) -> tuple[Shape, Shape]:
    listed = _per_rank(state, comm, counts)
    if listed[rank_id(state, comm)] != own:
        raise HcclError(
            HcclResult.E_PARA,
            f"this rank's count is {own}, and its entry in the counts is {listed[rank_id(state, comm)]}",
        )
    return listed, _per_rank(state, comm, offsets)


@_hccl("HcclAllGatherV", "ptr uint64 ptr ptr ptr int ptr ptr")
def all_gather_v(
    state: AclState, source: int, count: int, out: int, counts: int, offsets: int, dtype: int, comm: int, stream: int
) -> None:
    _submit(
        state,
        comm,
        stream,
        Call("all_gather_v", _dtype(dtype), *_uneven_parts(state, comm, counts, offsets, count)),
        source,
        out,
    )


@_hccl("HcclReduceScatterV", "ptr ptr ptr ptr uint64 int int ptr ptr")
def reduce_scatter_v(
    state: AclState,
    source: int,
    counts: int,
    offsets: int,
    out: int,
    count: int,
    dtype: int,
    op: int,
    comm: int,
    stream: int,
) -> None:
    call = Call("reduce_scatter_v", _dtype(dtype), *_uneven_parts(state, comm, counts, offsets, count), _reduction(op))
    _submit(state, comm, stream, call, source, out)


@_hccl("HcclAlltoAll", "ptr uint64 int ptr uint64 int ptr ptr")
def all_to_all(
    state: AclState,
    source: int,
    count: int,
    dtype: int,
    out: int,
    recv_count: int,
    recv_dtype: int,
    comm: int,
    stream: int,
) -> None:
    if count != recv_count:
        raise HcclError(HcclResult.E_PARA, f"the counts are {count} and {recv_count}, needs them equal")
    counts, offsets = _equal_parts(state, comm, count)
    call = Call("all_to_all", _dtype(dtype, recv_dtype), counts, offsets, recv_counts=counts, recv_offsets=offsets)
    _submit(state, comm, stream, call, source, out)


@_hccl("HcclAlltoAllV", "ptr ptr ptr int ptr ptr ptr int ptr ptr")
def all_to_all_v(state: AclState, *given: int) -> None:
    source, *sent, dtype, out, recv_counts, recv_offsets, recv_dtype, comm, stream = given
    counts, offsets, *received = (_per_rank(state, comm, each) for each in (*sent, recv_counts, recv_offsets))
    call = Call(
        "all_to_all_v", _dtype(dtype, recv_dtype), counts, offsets, recv_counts=received[0], recv_offsets=received[1]
    )
    _submit(state, comm, stream, call, source, out)


@_hccl("HcclSend", "ptr uint64 int uint ptr ptr")
def send(state: AclState, source: int, count: int, dtype: int, peer: int, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("send", _dtype(dtype), (count,), root=peer), source, 0)


@_hccl("HcclRecv", "ptr uint64 int uint ptr ptr")
def recv(state: AclState, out: int, count: int, dtype: int, peer: int, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("recv", _dtype(dtype), (count,), root=peer), 0, out)


@_hccl("HcclBarrier", "ptr ptr")
def barrier(state: AclState, comm: int, stream: int) -> None:
    _submit(state, comm, stream, Call("barrier"), 0, 0)
