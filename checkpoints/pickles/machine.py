"""A pickle reader that imports nothing and calls nothing: what a pickle asks for comes back as inert records.

The standard unpickler, even with stand-in classes, allocates whatever a damaged length or memo index asks for, can
overflow the C stack, and reads every array into memory. This one does none of that.
"""

import codecs
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from zoo.checkpoints import limits
from zoo.checkpoints.regions import CUT_SHORT, Divisible
from zoo.errors import BadInput

_LAZY_FROM = 4096  # longer byte strings stay in the file
_MOST_OPERATIONS = 100 * limits.TENSORS
_SCALARS = (str, int, float, bytes, type(None))


class Global(NamedTuple):
    """A class or function that the pickle names."""

    path: str


class Persistent(NamedTuple):
    """A reference to something stored outside the pickle."""

    reference: Any


class OldString(str):
    """Python 2's `str`, which may be text or an array's bytes."""

    def raw(self) -> bytes:
        return self.encode("utf-8", "surrogateescape")


class Call:
    """A call that the pickle wanted made, and what it then wanted done to the result."""

    __slots__ = ("appended", "arguments", "items", "path", "state")

    def __init__(self, callee: Any, arguments: Any) -> None:
        self.path: str = callee.path if isinstance(callee, Global | Call) else "an unnamed callable"
        self.arguments: tuple[Any, ...] = arguments if type(arguments) is tuple else (arguments,)
        self.state: Any = None
        self.items: dict[Any, Any] | None = None
        self.appended: list[Any] | None = None


class Unpickler:
    """Reads one pickle after another from a region."""

    def __init__(self, region: Divisible, position: int = 0) -> None:
        self.region, self.position = region, position
        self.data = region.window(0, region.size)
        self.named: set[str] = set()
        self.references: list[Any] = []
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def load(self) -> Any:
        self.stack, self.marks, self.memo = [], [], {}
        data, stack = self.data, self.stack
        for _ in range(_MOST_OPERATIONS):
            if self.position >= len(data):
                raise BadInput(f"the pickle ends early: {CUT_SHORT}")
            opcode = data[self.position]
            self.position += 1
            if opcode == 0x2E:
                return stack.pop()
            if opcode in _PUSH:
                stack.append(_PUSH[opcode](self))
                if len(stack) > 2 * limits.TENSORS:
                    raise BadInput("the pickle is nested deeper, or holds more entries, than the limits allow")
            elif opcode in _DO:
                _DO[opcode](self)
            else:
                raise BadInput(f"the pickle has the unknown instruction {opcode:#04x}: the file is damaged")
        raise BadInput(f"the pickle is longer than the limit of {_MOST_OPERATIONS:,} instructions")

    def skip(self, length: int) -> int:
        start = self.position
        if length < 0 or start + length > len(self.data):
            raise BadInput(f"the pickle ends early: {CUT_SHORT}")
        self.position += length
        return start

    def take(self, length: int) -> bytes:
        start = self.skip(length)
        return bytes(self.data[start : start + length])

    def number(self, length: int, signed: bool = False) -> int:
        start = self.skip(length)
        return int.from_bytes(self.data[start : start + length], "little", signed=signed)

    def line(self) -> bytes:
        length = 64
        while (end := bytes(self.data[self.position : self.position + length]).find(b"\n")) < 0:
            if self.position + length >= len(self.data):
                raise BadInput(f"the pickle ends early: {CUT_SHORT}")
            length *= 4
        return self.take(end + 1)[:-1]

    def text(self, length: int) -> str:
        return self.take(length).decode("utf-8", "surrogatepass")

    def blob(self, length: int) -> bytes | Divisible:
        return self.take(length) if length < _LAZY_FROM else self.region.part(self.skip(length), length)

    def old_string(self, length: int) -> OldString | Divisible:
        blob = self.blob(length)
        return OldString(blob, "utf-8", "surrogateescape") if isinstance(blob, bytes) else blob

    def name(self, module: str, name: str) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global's name is not text")
        path = f"{_RENAMED.get(module, module)}.{name}"
        self.named.add(path)
        return Global(path)

    def named_in_lines(self) -> Global:
        return self.name(self.line().decode(), self.line().decode())

    def persistent(self, reference: Any) -> Persistent | Global:
        if type(reference) is tuple:
            # Old torch files give a module's class this way, with its source code.
            for part in reference[:2] if reference[0] == "module" else reference[:1]:
                if isinstance(part, Global):
                    return part
        self.references.append(reference)
        return Persistent(reference)

    def pop(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise ValueError("the pickle takes more from its stack than is there")
        start = len(self.stack) - count
        popped = self.stack[start:]
        del self.stack[start:]
        return popped

    def mark(self) -> None:
        self.marks.append(len(self.stack))
        # Each level of a container is one mark, and an object with its state takes a few.
        limits.check_nesting(len(self.marks) // 4)

    def since_mark(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())

    def discard(self) -> None:
        if self.marks and self.marks[-1] == len(self.stack):
            self.marks.pop()
        else:
            self.stack.pop()

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def append(self, members: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.appended = target.appended or []
            target = target.appended
        target.extend(members)

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.items = target.items or {}
            target = target.items
        target.update(_pairs(flat))

    def build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    return {safe_key(key): value for key, value in zip(flat[::2], flat[1::2], strict=True)}


def safe_key(key: Any) -> Any:
    """Hashing a nested tuple can take exponential time, so only flat ones are keys as they stand."""
    if isinstance(key, (*_SCALARS, Global, Call)) or (type(key) is tuple and all(isinstance(k, _SCALARS) for k in key)):
        return key
    return Call(Global("builtins.tuple"), ())


def _text_integer(line: bytes) -> int:
    return {b"00": False, b"01": True}.get(line, int(line))


def _quoted(line: bytes) -> OldString:
    return OldString(codecs.escape_decode(line[1:-1])[0], "utf-8", "surrogateescape")


def _call_first(members: list[Any]) -> Call:
    return Call(members[0], tuple(members[1:]))


_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "_io": "io"}
_Table = dict[bytes, Callable[[Unpickler], Any]]

_PUSHING: _Table = {
    b"N": lambda p: None,
    b"\x88": lambda p: True,
    b"\x89": lambda p: False,
    b"I": lambda p: _text_integer(p.line()),
    b"L": lambda p: int(p.line().rstrip(b"L")),
    b"J": lambda p: p.number(4, signed=True),
    b"K": lambda p: p.number(1),
    b"M": lambda p: p.number(2),
    b"\x8a": lambda p: p.number(p.number(1), signed=True),
    b"\x8b": lambda p: p.number(p.number(4), signed=True),
    b"F": lambda p: float(p.line()),
    b"G": lambda p: struct.unpack(">d", p.take(8))[0],
    b"S": lambda p: _quoted(p.line()),
    b"T": lambda p: p.old_string(p.number(4)),
    b"U": lambda p: p.old_string(p.number(1)),
    b"V": lambda p: p.line().decode("raw-unicode-escape"),
    b"X": lambda p: p.text(p.number(4)),
    b"\x8c": lambda p: p.text(p.number(1)),
    b"\x8d": lambda p: p.text(p.number(8)),
    b"B": lambda p: p.blob(p.number(4)),
    b"C": lambda p: p.blob(p.number(1)),
    b"\x8e": lambda p: p.blob(p.number(8)),
    b"\x96": lambda p: p.blob(p.number(8)),
    b")": lambda p: (),
    b"t": lambda p: tuple(p.since_mark()),
    b"\x85": lambda p: tuple(p.pop(1)),
    b"\x86": lambda p: tuple(p.pop(2)),
    b"\x87": lambda p: tuple(p.pop(3)),
    b"]": lambda p: [],
    b"l": lambda p: p.since_mark(),
    b"}": lambda p: {},
    b"d": lambda p: _pairs(p.since_mark()),
    b"\x8f": lambda p: Call(Global("builtins.set"), ()),
    b"\x91": lambda p: Call(Global("builtins.frozenset"), (p.since_mark(),)),
    b"2": lambda p: p.stack[-1],
    b"g": lambda p: p.memo[int(p.line())],
    b"h": lambda p: p.memo[p.number(1)],
    b"j": lambda p: p.memo[p.number(4)],
    b"c": lambda p: p.named_in_lines(),
    b"\x93": lambda p: p.name(*p.pop(2)),
    b"\x82": lambda p: Global(f"extension {p.number(1)}"),
    b"\x83": lambda p: Global(f"extension {p.number(2)}"),
    b"\x84": lambda p: Global(f"extension {p.number(4)}"),
    b"R": lambda p: Call(*p.pop(2)),
    b"\x81": lambda p: Call(*p.pop(2)),
    b"\x92": lambda p: Call(*p.pop(3)[:2]),
    b"i": lambda p: Call(p.named_in_lines(), tuple(p.since_mark())),
    b"o": lambda p: _call_first(p.since_mark()),
    b"P": lambda p: p.persistent(p.line().decode()),
    b"Q": lambda p: p.persistent(p.stack.pop()),
}
_DOING: _Table = {
    b"(": Unpickler.mark,
    b"0": Unpickler.discard,
    b"1": Unpickler.since_mark,
    b"b": Unpickler.build,
    b"a": lambda p: p.append(p.pop(1)),
    b"e": lambda p: p.append(p.since_mark()),
    b"\x90": lambda p: p.append(p.since_mark()),
    b"s": lambda p: p.set_items(p.pop(2)),
    b"u": lambda p: p.set_items(p.since_mark()),
    b"p": lambda p: p.remember(int(p.line())),
    b"q": lambda p: p.remember(p.number(1)),
    b"r": lambda p: p.remember(p.number(4)),
    b"\x94": lambda p: p.remember(len(p.memo)),
    b"\x80": lambda p: p.skip(1),
    b"\x95": lambda p: p.skip(8),
    b"\x98": lambda p: None,
}
_PUSH = {opcode[0]: action for opcode, action in _PUSHING.items()}
_DO = {opcode[0]: action for opcode, action in _DOING.items()}
