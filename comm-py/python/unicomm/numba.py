"""Lets `@njit` functions take a `Team`, and make its calls with no trip through the interpreter.

The methods are the blocking ones for arrays, with the same arguments. `rank` and `size` are there too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    make_attribute_wrapper,
    models,
    overload_method,
    register_model,
    typeof_impl,
    unbox,
)

from . import _core
from ._core import Team

__all__ = ["Status", "team_type"]

_ENTRY, _VERBS, _ELEMENTS = _core.numba_entry()
_FIELDS = {"address": "_address", "rank": "rank", "size": "size"}
_ABSENT = -(1 << 63)
# By name, so that `cache=True` keeps no address.
_SYMBOL = "unicomm_numba_entry"
binding.add_symbol(_SYMBOL, _ENTRY)


class Status(NamedTuple):
    """What a receive returns in compiled code."""

    source: int
    tag: int
    len: int


class _Failure(Exception):
    """Compiled code raises this. Making the instance on the way out raises the call's own exception."""

    def __new__(cls) -> NoReturn:
        _core.raise_numba_failure()
        raise RuntimeError("a call of unicomm has failed")


class _TeamType(types.Type):
    def __init__(self) -> None:
        super().__init__("unicomm.Team")


#: The type of a team, for explicit signatures and for the fields of a `jitclass`.
team_type = _TeamType()
typeof_impl.register(Team)(lambda _team, _context: team_type)


@register_model(_TeamType)
class _TeamModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        owner = [("owner", types.MemInfoPointer(types.voidptr)), ("object", types.pyobject)]
        super().__init__(manager, kind, owner + [(name, types.intp) for name in _FIELDS])


make_attribute_wrapper(_TeamType, "rank", "rank")
make_attribute_wrapper(_TeamType, "size", "size")


@unbox(_TeamType)
def _unbox(kind: Any, team: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    native.object, native.owner = team, c.pyapi.nrt_meminfo_new_from_pyobject(team, team)
    for name, attribute in _FIELDS.items():
        number = c.pyapi.object_getattr_string(team, attribute)
        setattr(native, name, c.pyapi.number_as_ssize_t(number))
        c.pyapi.decref(number)
    return NativeValue(native._getvalue(), is_error=c.pyapi.c_api_error())


@box(_TeamType)
def _box(kind: Any, value: Any, c: Any) -> Any:
    team = cgutils.create_struct_proxy(kind)(c.context, c.builder, value).object
    c.pyapi.incref(team)
    c.context.nrt.decref(c.builder, kind, value)
    return team


_GLOBAL_TEAMS: list[Team] = []  # Compiled code has their addresses.


@lower_constant(_TeamType)
def _constant(context: Any, builder: Any, kind: Any, team: Team) -> Any:
    _GLOBAL_TEAMS.append(team)
    native = cgutils.create_struct_proxy(kind)(context, builder)
    native.object = context.add_dynamic_addr(builder, id(team), "a team")
    for name, attribute in _FIELDS.items():
        setattr(native, name, context.get_constant(types.intp, getattr(team, attribute)))
    return native._getvalue()


def _check(arrays: Sequence[Any]) -> Any:
    """The type of element of a call on these types: its input, its output, and both lists of counts."""
    given = [array for array in arrays[:2] if array != types.none]
    for array in given:
        if not isinstance(array, types.Array) or array.dtype.name not in _ELEMENTS:
            raise TypingError(f"a team takes arrays of numbers here, not {array}")
    if len({array.dtype for array in given}) > 1:
        raise TypingError(f"the input and the output must have one type, unlike {given}")
    if arrays[1] != types.none and not arrays[1].mutable:
        raise TypingError("the array is read-only, but the call writes to it; pass a writable array")
    for counts in arrays[2:]:
        if counts != types.none and not isinstance(getattr(counts, "dtype", None), types.Integer):
            raise TypingError(f"counts must be whole numbers, not {counts}")
    return given[0].dtype if given else types.uint8


def _write_back(array: Any, copy: Any) -> None:
    if copy.ctypes.data != array.ctypes.data:
        array[...] = copy


class _Lowering:
    """Generates one call."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder, self.word = context, builder, context.get_value_type(types.intp)
        # For each argument that needed a copy, the types and the values of both.
        self.copies: dict[int, tuple[list[Any], list[Any]]] = {}

    def fields(self, kind: Any, value: Any) -> Any:
        return self.context.make_helper(self.builder, kind, value)

    def span(self, at: int, kind: Any, value: Any) -> list[Any]:
        """The address and the bytes of array number `at`, or of a contiguous copy."""
        if kind == types.none:
            return [self.word(0), self.word(0)]
        if at < 2:
            plain, convert = kind.copy(layout="C"), lambda it: np.ascontiguousarray(it)
        else:
            plain, convert = types.intp[::1], lambda it: np.asarray(it).astype(np.intp)
        if kind != plain:
            copy = self.context.compile_internal(self.builder, convert, plain(kind), [value])
            self.copies[at], value = ([kind, plain], [value, copy]), copy
        array = self.fields(plain, value)
        return [self.builder.ptrtoint(array.data, self.word), self.builder.mul(array.nitems, array.itemsize)]

    def origin(self, kind: Any, value: Any) -> list[Any]:
        """The address and the bytes of an array's extents, and the Python object that it is a view of."""
        if kind == types.none:
            return [self.word(0)] * 3
        array = self.fields(kind, value)
        extents = cgutils.alloca_once_value(self.builder, array.shape)
        address, parent = (self.builder.ptrtoint(it, self.word) for it in (extents, array.parent))
        # Only the reference in `meminfo` keeps the parent alive.
        parent = self.builder.select(cgutils.is_null(self.builder, array.meminfo), self.word(0), parent)
        return [address, self.word(8 * kind.ndim), parent]

    def number(self, kind: Any, value: Any) -> Any:
        maybe = types.Optional(types.intp)
        it = self.fields(maybe, self.context.cast(self.builder, value, kind, maybe))
        return self.builder.select(cgutils.as_bool_bit(self.builder, it.valid), it.data, self.word(_ABSENT))

    def call(self, words: list[Any]) -> list[Any]:
        """Calls with the `Frame` of src/numba.rs, and returns its last three words."""
        builder = self.builder
        frame = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        entry = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(self.word, [frame.type]), _SYMBOL
        )
        has_failed = cgutils.is_true(builder, builder.call(entry, [frame]))
        if 1 in self.copies:
            kinds, values = self.copies[1]
            self.context.compile_internal(builder, _write_back, types.none(*kinds), values)
        for kinds, values in self.copies.values():
            self.context.nrt.decref(builder, kinds[1], values[1])
        with builder.if_then(has_failed, likely=False):
            self.context.call_conv.return_user_exc(builder, _Failure)
        return [builder.load(cgutils.gep_inbounds(builder, frame, 0, len(words) - at)) for at in (3, 2, 1)]


@intrinsic(prefer_literal=True)
def _call(_typing: Any, verb: Any, team: Any, arrays: Any, op: Any, numbers: Any) -> Any:
    """`arrays` are those of `_check`, and `numbers` the peer, the source and the tag."""
    dtype = _check(arrays.types)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def each(at: int) -> Any:
            return zip(signature.args[at].types, cgutils.unpack_tuple(builder, values[at]), strict=True)

        it = _Lowering(context, builder)
        spans, name = (
            [it.span(at, *array) for at, array in enumerate(each(2))],
            it.fields(types.unicode_type, values[3]),
        )
        codes = _VERBS.index(verb.literal_value), _ELEMENTS.index(dtype.name), np.dtype(dtype.name).itemsize
        words = [it.fields(team, values[1]).address, *map(it.word, codes), *spans[0], *spans[1]]
        words += [builder.ptrtoint(name.data, it.word), name.length, *spans[2], *spans[3]]
        given, taken = (it.origin(*array) for array in list(each(2))[:2])
        words += [*given[:2], *taken[:2], given[2], taken[2]]
        status = it.call([*words, *(it.number(*number) for number in each(4)), it.word(0)])
        return context.make_tuple(builder, signature.return_type, status)

    return types.NamedUniTuple(types.intp, 3, Status)(
        verb, team, arrays, types.unicode_type, numbers
    ), generate


def _method(body: Callable[..., Any]) -> None:
    """Gives teams the method that `body` is named after."""
    overload_method(_TeamType, body.__name__)(functools.wraps(body)(lambda *_types, **_named: body))


@_method
def send(team: Any, array: Any, to: int, tag: int = 0) -> None:
    _call("send", team, (array, None, None, None), "sum", (to, 0, tag))


@_method
def recv(team: Any, array: Any, source: int | None = None, tag: int | None = None) -> Any:
    return _call("recv", team, (None, array, None, None), "sum", (0, source, tag))


@_method
def send_recv(
    team: Any, outgoing: Any, to: int, incoming: Any, source: int | None = None, tag: int = 0
) -> Any:
    return _call("send_recv", team, (outgoing, incoming, None, None), "sum", (to, source, tag))


@_method
def barrier(team: Any) -> None:
    _call("barrier", team, (None, None, None, None), "sum", (0, 0, 0))


@_method
def broadcast(team: Any, array: Any, root: int = 0) -> None:
    _call("broadcast", team, (None, array, None, None), "sum", (root, 0, 0))


@_method
def all_reduce(team: Any, array: Any, op: str = "sum") -> None:
    _call("all_reduce", team, (None, array, None, None), op, (0, 0, 0))


@_method
def reduce(team: Any, array: Any, op: str = "sum", root: int = 0) -> None:
    _call("reduce", team, (None, array, None, None), op, (root, 0, 0))


@_method
def scan(team: Any, array: Any, op: str = "sum") -> None:
    _call("scan", team, (None, array, None, None), op, (0, 0, 0))


@_method
def exclusive_scan(team: Any, array: Any, op: str = "sum") -> None:
    _call("exclusive_scan", team, (None, array, None, None), op, (0, 0, 0))


@_method
def all_reduce_into(team: Any, input: Any, output: Any, op: str = "sum") -> None:
    _call("all_reduce", team, (input, output, None, None), op, (0, 0, 0))


@_method
def reduce_into(team: Any, input: Any, output: Any, op: str = "sum", root: int = 0) -> None:
    _call("reduce", team, (input, output, None, None), op, (root, 0, 0))


@_method
def scan_into(team: Any, input: Any, output: Any, op: str = "sum") -> None:
    _call("scan", team, (input, output, None, None), op, (0, 0, 0))


@_method
def exclusive_scan_into(team: Any, input: Any, output: Any, op: str = "sum") -> None:
    _call("exclusive_scan", team, (input, output, None, None), op, (0, 0, 0))


@_method
def reduce_scatter(team: Any, whole: Any, mine: Any, op: str = "sum") -> None:
    _call("reduce_scatter", team, (whole, mine, None, None), op, (0, 0, 0))


@_method
def gather(team: Any, mine: Any, whole: Any, root: int = 0) -> None:
    _call("gather", team, (mine, whole, None, None), "sum", (root, 0, 0))


@_method
def scatter(team: Any, whole: Any, mine: Any, root: int = 0) -> None:
    _call("scatter", team, (whole, mine, None, None), "sum", (root, 0, 0))


@_method
def all_gather(team: Any, mine: Any, whole: Any) -> None:
    _call("all_gather", team, (mine, whole, None, None), "sum", (0, 0, 0))


@_method
def all_to_all(team: Any, outgoing: Any, incoming: Any) -> None:
    _call("all_to_all", team, (outgoing, incoming, None, None), "sum", (0, 0, 0))


@_method
def gather_varying(team: Any, mine: Any, whole: Any, counts: Any, root: int = 0) -> None:
    _call("gather_varying", team, (mine, whole, counts, None), "sum", (root, 0, 0))


@_method
def scatter_varying(team: Any, whole: Any, counts: Any, mine: Any, root: int = 0) -> None:
    _call("scatter_varying", team, (whole, mine, counts, None), "sum", (root, 0, 0))


@_method
def all_gather_varying(team: Any, mine: Any, whole: Any, counts: Any) -> None:
    _call("all_gather_varying", team, (mine, whole, counts, None), "sum", (0, 0, 0))


@_method
def all_to_all_varying(team: Any, outgoing: Any, send_counts: Any, incoming: Any, recv_counts: Any) -> None:
    _call("all_to_all_varying", team, (outgoing, incoming, send_counts, recv_counts), "sum", (0, 0, 0))


@_method
def reduce_scatter_varying(team: Any, whole: Any, counts: Any, mine: Any, op: str = "sum") -> None:
    _call("reduce_scatter_varying", team, (whole, mine, counts, None), op, (0, 0, 0))
