"""Reading a pickle as plain data. Nothing that it names is imported or called.

Containers and tensors are understood, the latter as descriptions. Any other object becomes an inert `Instance`.
"""

import math
import pickletools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

MAX_STEPS = 2**22  # a few seconds; a state dict takes about 30 for each tensor
MAX_KEY_LENGTH, MAX_AXES, MAX_INDEX = 500, 8, 2**40

# Quantised storages are listed for their width alone, which is needed to step over them.
_STORAGE_TYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "Untyped": torch.uint8,
    "QInt8": torch.int8, "QInt32": torch.int32, "QUInt8": torch.uint8, "QUInt4x2": torch.uint8, "QUInt2x4": torch.uint8,
}  # fmt: skip
_NEWER_TYPES = {str(dtype): dtype for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)}
_PARAMETERS = "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable"
_WRAPPERS = "_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The opcodes that push their argument.
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")


class Global(NamedTuple):
    name: str


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: torch.dtype
    length: int
    start: int = 0  # of a view into it, which PyTorch 0.4 and earlier could save


@dataclass(frozen=True)
class TensorRecord:
    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Instance(dict[str, Any]):
    """An object of any class, with its items if it is a mapping."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_network = False
        self.tensor: TensorRecord | None = None  # of a Parameter from before PyTorch 0.4


class Unpickler:
    """Reads one pickle after another from a file. What is malformed raises, and what it raises varies."""

    def __init__(self, file: Any) -> None:
        self.file, self.steps = file, 0
        self.storages: dict[str, Storage] = {}

    def load(self) -> Any:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(self.file):
            self.spend(1)
            name = opcode.name
            if name in _CONSTANTS or _LITERAL.fullmatch(name):
                self.stack.append(_CONSTANTS.get(name, argument))
            elif not (self._remember(name, argument) or self._collect(name) or self._construct(name, argument)):
                raise ValueError(f"it uses the pickle opcode {name}")
        return self.stack.pop()

    def spend(self, steps: int) -> None:
        """One bound on time, the stack, the memo and all containers."""
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise ValueError("it holds millions of objects")

    def _take(self, count: int | None = None) -> list[Any]:
        """The top of the stack: so many things, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is malformed")
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _remember(self, opcode: str, argument: Any) -> bool:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[_index(len(self.memo) if argument is None else argument, MAX_STEPS)] = self.stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                self.stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(self.stack))
            case "POP" | "POP_MARK":
                self._take(1 if opcode == "POP" else None)
            case _:
                return opcode in ("PROTO", "FRAME", "STOP")
        return True

    def _collect(self, opcode: str) -> bool:
        match opcode:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                self.stack.append(tuple(self._take(int(opcode[-1]))))
            case "TUPLE" | "LIST" | "FROZENSET":
                self.stack.append(self._take())
            case "EMPTY_LIST" | "EMPTY_SET":
                self.stack.append([])
            case "EMPTY_DICT" | "DICT":
                self.stack.append(_entries(self._take(None if opcode == "DICT" else 0)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = self._take(1 if opcode == "APPEND" else None)
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += added
            case "SETITEM" | "SETITEMS":
                entries = _entries(self._take(2 if opcode == "SETITEM" else None))
                self.stack[-1].update(entries)
            case _:
                return False
        return True

    def _construct(self, opcode: str, argument: Any) -> bool:
        match opcode:
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if opcode == "GLOBAL" else self._take(2)
                self.stack.append(Global(".".join(part[:MAX_KEY_LENGTH] for part in parts)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                self.stack.append(self._call(*self._take(3 if opcode == "NEWOBJ_EX" else 2)[:2]))
            case "OBJ" | "INST":  # Python 2's old-style classes
                self._take()
                self.stack.append(Instance("object"))
            case "BUILD":
                state = self.stack.pop()
                _note_state(self.stack[-1], state)
            case "BINPERSID":
                self.stack.append(self._persistent(*self.stack.pop()[:7]))
            case _:
                return False
        return True

    def _call(self, function: Any, arguments: Any) -> Any:
        """What a call would give, as far as it matters here."""
        name = function.name if isinstance(function, Global | Instance) else "object"
        match name.removeprefix("torch._utils."), arguments[:9]:
            case "torch._tensor._rebuild_from_type_v2", [Global(inner), _, inside, _] if inner != name:
                return self._call(Global(inner), inside)
            case "collections.OrderedDict", [pairs]:  # as Python 2 wrote it
                self.spend(len(pairs))
                return _entries([part for key, value in pairs for part in (key, value)])
            case "_rebuild_tensor" | "_rebuild_tensor_v2", [Storage() as storage, offset, shape, strides, *more]:
                if not any(more[2:]):  # or it is lazily negated or conjugated
                    return _tensor(storage, storage.dtype, offset, shape, strides)
            case "_rebuild_tensor_v3", [Storage() as storage, offset, shape, strides, _, _, Global(dtype)]:
                if dtype in _NEWER_TYPES:
                    return _tensor(storage, _NEWER_TYPES[dtype], offset, shape, strides)
            case wrapper, [TensorRecord() as tensor, *_] if wrapper in _WRAPPERS + _PARAMETERS:
                return tensor
            case "copy_reg._reconstructor" | "copyreg._reconstructor", [Global(cls), *_]:
                return Instance(cls)
        return Instance(name)

    def _persistent(self, kind: str, cls: Global, *rest: Any) -> Any:
        if kind == "module":  # with its source code, before PyTorch 1.6
            return cls
        key, _device, length, *view = rest
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        dtype, length = _STORAGE_TYPES[cls.name.rpartition(".")[2].removesuffix("Storage")], _index(length)
        self.storages.setdefault(key, Storage(key, dtype, length))
        return Storage(key, dtype, length, _index(view[0][1]) if view and view[0] else 0)


def _index(value: object, limit: int = MAX_INDEX) -> int:
    if not isinstance(value, int) or not 0 <= value < limit:
        raise ValueError("a size or an index is out of range")
    return value


def _entries(flat: list[Any]) -> dict[str, Any]:
    """Only names and numbers can lead to weights. Other keys are never hashed, since they can nest without end."""
    return {
        str(key): value
        for key, value in zip(flat[::2], flat[1::2], strict=True)
        if (isinstance(key, str) and len(key) <= MAX_KEY_LENGTH) or (isinstance(key, int) and key.bit_length() <= 64)
    }


def _note_state(target: object, state: Any) -> None:
    if isinstance(target, Instance):
        target.is_network = isinstance(state, dict) and "_modules" in state and "_parameters" in state
        if target.name in _PARAMETERS and isinstance(state, list | tuple) and isinstance(state[0], TensorRecord):
            target.tensor = state[0]


def _tensor(storage: Storage, dtype: torch.dtype, offset: Any, shape: Any, strides: Any) -> TensorRecord:
    if not len(shape) == len(strides) <= MAX_AXES:
        raise ValueError("a tensor has too many axes")
    offset, shape, strides = storage.start + _index(offset), tuple(map(_index, shape)), tuple(map(_index, strides))
    _index(math.prod(max(side, 1) for side in shape))
    last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * dtype.itemsize > storage.length * storage.dtype.itemsize:
        raise ValueError("a tensor reaches beyond its storage")
    return TensorRecord(storage, dtype, offset, shape, strides)
