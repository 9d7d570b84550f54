"""Validation of values against their annotations, before encoding can coerce them.

msgspec's constructors validate nothing, and its encoder turns bytes into base64 text. Only types
are checked here: decoding checks the formats and the ranges.
"""

import inspect
import os
from collections.abc import Buffer, Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from pathlib import Path
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NewType,
    TypeAliasType,
    Union,
    Unpack,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from msgspec import Struct

from settleq.protocol.errors import ArgumentError, RejectedError

_CALL_OPTIONS = frozenset({"timeout", "wait"})
"""The parameters of a call that do not become fields of its command."""
_SCALAR_TYPES = frozenset({str, int, float, bool, bytes, NoneType})
_EQUIVALENT_TYPES: frozendict[type, tuple[type, ...]] = frozendict(
    {float: (float, int), tuple: (tuple, list), list: (list, tuple), Path: (os.PathLike,)}
)


class _Constraint(NamedTuple):
    """An annotation, reduced to what `isinstance` can check."""

    types: tuple[type, ...]
    item: _Constraint | None = None
    """The constraint on each item of a list or a tuple."""


class _Mismatch(NamedTuple):
    path: str
    value: object
    constraint: _Constraint

    def format_message(self) -> str:
        """Name the types and not the value, which may be content or a secret."""
        expected = " or ".join(map(_format_type, self.constraint.types))
        if bytes in self.constraint.types and isinstance(self.value, Buffer):
            remedy = "Convert it with `bytes()`"
        elif str in self.constraint.types and isinstance(self.value, Buffer):
            remedy = "Decode it first"
        else:
            remedy = "Convert it first"
        return f"`{self.path}` must be {expected}, got {_format_type(type(self.value))}. {remedy}."


def validate_fields(struct: Struct, prefix: str = "") -> None:
    """Raise `RejectedError` if a field of `struct`, at any depth, has the wrong type.

    The message names the field after `prefix`.
    """
    if mismatch := _find_field_mismatch(struct, prefix):
        raise RejectedError("malformed", mismatch.format_message())


def validate_arguments[F: Callable[..., Any]](function: F) -> F:
    """Make `function` raise `ArgumentError` for an argument of the wrong type."""
    return _add_validation(function, sends_command=False)


def validate_command_arguments[F: Callable[..., Any]](function: F) -> F:
    """Do `validate_arguments`, but raise `RejectedError` for an argument that a command carries."""
    return _add_validation(function, sends_command=True)


def _add_validation[F: Callable[..., Any]](function: F, *, sends_command: bool) -> F:
    positional_names = function.__code__.co_varnames[: function.__code__.co_argcount]

    def validate_call(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        constraints = _get_constraints(function)
        for name, value in (*zip(positional_names, args, strict=False), *kwargs.items()):
            if name in constraints and (mismatch := _find_mismatch(name, value, constraints[name])):
                if sends_command and name not in _CALL_OPTIONS:
                    raise RejectedError("malformed", mismatch.format_message())
                raise ArgumentError(mismatch.format_message(), parameter=name)

    def call_function(*args: object, **kwargs: object) -> Any:
        validate_call(args, kwargs)
        return function(*args, **kwargs)

    async def await_function(*args: object, **kwargs: object) -> Any:
        validate_call(args, kwargs)
        return await function(*args, **kwargs)

    wrapper = await_function if inspect.iscoroutinefunction(function) else call_function
    return cast(F, wraps(function)(wrapper))


def _find_mismatch(path: str, value: object, constraint: _Constraint) -> _Mismatch | None:
    types = constraint.types
    if type(value) in _SCALAR_TYPES and type(value) in types:
        return None
    # To `isinstance`, a bool is an int, and one string or one mapping is an iterable of several.
    if (
        isinstance(value, bool)
        or not isinstance(value, _add_equivalent_types(types))
        or (isinstance(value, str | bytes | Mapping) and _expects_items(value, types))
    ):
        return _Mismatch(path, value, constraint)
    if isinstance(value, Struct):
        return _find_field_mismatch(value, f"{path}.")
    if constraint.item and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if mismatch := _find_mismatch(f"{path}[{index}]", item, constraint.item):
                return mismatch
    return None


def _find_field_mismatch(struct: Struct, prefix: str = "") -> _Mismatch | None:
    for name, constraint in _get_constraints(type(struct)).items():
        if mismatch := _find_mismatch(prefix + name, getattr(struct, name), constraint):
            return mismatch
    return None


def _expects_items(value: object, types: tuple[type, ...]) -> bool:
    """Return whether `value` matches `types` only because it is iterable."""
    return all(match in (Iterable, Sequence) for match in types if isinstance(value, match))


@cache
def _get_constraints(annotated: Callable[..., object]) -> dict[str, _Constraint]:
    """Return the constraint on each parameter of a function, or on each field of a class."""
    constraints: dict[str, _Constraint] = {}
    for name, annotation in get_type_hints(annotated).items():
        if get_origin(annotation) is Unpack:
            constraints |= _get_constraints(*get_args(annotation))
        elif name != "return" and not name.startswith("__"):
            constraint = _build_constraint(annotation)
            if object not in constraint.types:
                constraints[name] = constraint
    return constraints


def _build_constraint(*alternatives: Any) -> _Constraint:
    """Build the constraint that accepts a value of any of the annotations `alternatives`."""
    types: dict[type, None] = {}
    item_annotations = []
    pending = list(alternatives)
    while pending:
        annotation = pending.pop(0)
        origin, arguments = get_origin(annotation), get_args(annotation)
        if isinstance(annotation, NewType):
            pending.insert(0, annotation.__supertype__)
        elif isinstance(annotation, TypeAliasType):
            pending.insert(0, annotation.__value__)
        elif origin is Annotated:
            pending.insert(0, arguments[0])
        elif origin is Union:
            pending[:0] = arguments
        elif origin is Literal:
            pending[:0] = map(type, arguments)
        elif annotation is Any or not isinstance(origin or annotation, type):
            types[object] = None
        else:
            types[origin or annotation] = None
            if origin in (tuple, list, Sequence, Iterable):
                item_annotations += [argument for argument in arguments if argument is not ...]
    item = _build_constraint(*item_annotations) if item_annotations else None
    return _Constraint(tuple(types), item if item and object not in item.types else None)


@cache
def _add_equivalent_types(types: tuple[type, ...]) -> tuple[type, ...]:
    return tuple(*_EQUIVALENT_TYPES.get(declared, (declared,)) for declared in types)


def _format_type(value_type: type) -> str:
    if value_type is Iterable:
        return "a list or another iterable of items"
    return "None" if value_type is NoneType else value_type.__name__
