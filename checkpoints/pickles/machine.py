"""A pickle reader that imports nothing and calls nothing: what a pickle asks for comes back as inert records.

The standard unpickler, even with stand-in classes, allocates whatever a damaged length or memo index asks for, can
overflow the C stack, and reads every array into memory. This one does none of that.
"""

import codecs
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from zoo.checkpoints import limits
from zoo.checkpoints.io.regions import CUT_SHORT, Divisible
from zoo.errors import BadInput

_BUFFER_BYTES = 1 << 16
_LAZY_FROM = 4096  # longer byte strings stay in the file
_MOST_OPERATIONS = 100 * limits.TENSORS
_SCALARS = (str, int, float, bytes, type(None))
_CONTAINERS = frozenset((list, tuple, dict))
_UNSIGNED, _SIGNED = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from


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
        self.path: str = callee.path if isinstance(callee, (Global, Call)) else "an unnamed callable"
        self.arguments: tuple[Any, ...] = arguments if type(arguments) is tuple else (arguments,)
        self.state: Any = None
        self.items: dict[Any, Any] | None = None
        self.appended: list[Any] | None = None


class Unpickler:
    """Reads one pickle after another from a region."""

    def __init__(self, region: Divisible, position: int = 0) -> None:
        self.region, self.position = region, position
        self._buffer, self._buffer_start = b"", 0
        self.named: set[str] = set()
        self.references: list[Any] = []
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.shared: dict[int, Any] = {}  # by id: the plain containers that the pickle uses more than once

    def load(self) -> Any:
        self.stack, self.marks, self.memo, self.shared = [], [], {}, {}
        left = _MOST_OPERATIONS
        while left > 0:
            left -= self._run_common_instructions() + 1
            opcode = self.number(1)
            if opcode == 0x2E:
                _refuse_endless_unfolding(self.shared)
                return self.stack.pop()
            if opcode in _PUSH:
                self.stack.append(_PUSH[opcode](self))
            elif opcode in _DO:
                _DO[opcode](self)
            else:
                raise BadInput(f"the pickle has the unknown instruction {opcode:#04x}: the file is damaged")
            if len(self.stack) > 2 * limits.TENSORS:
                raise BadInput("the pickle is nested deeper, or holds more entries, than the limits allow")
        raise BadInput(f"the pickle is longer than the limit of {_MOST_OPERATIONS:,} instructions")

    def _run_common_instructions(self) -> int:
        """The thirty that torch spends on each tensor, without the tables' calls. Stops at any other, and counts."""
        data, at = self._buffer, self.position - self._buffer_start
        stack, marks, memo, push = self.stack, self.marks, self.memo, self.stack.append
        safe_end, done = len(data) - 260, 0  # No instruction here is longer.
        while 0 <= at < safe_end:
            opcode = data[at]
            if opcode == 0x72:  # r
                memo[_UNSIGNED(data, at + 1)[0]] = stack[-1]
                at += 5
            elif opcode == 0x68:  # h
                if type(value := memo[data[at + 1]]) in _CONTAINERS:
                    break
                push(value)
                at += 2
            elif opcode == 0x4B:  # K
                push(data[at + 1])
                at += 2
            elif opcode == 0x28 and len(marks) < limits.NESTING:  # (
                marks.append(len(stack))
                at += 1
            elif opcode == 0x74 and marks[-1] <= len(stack):  # t
                start = marks.pop()
                stack[start:] = [tuple(stack[start:])]
                at += 1
            elif opcode == 0x58 and (length := _UNSIGNED(data, at + 1)[0]) < 256:  # X
                at += 5 + length
                push(data[at - length : at].decode("utf-8", "surrogatepass"))
            elif opcode == 0x52:  # R
                arguments = stack.pop()
                stack[-1] = Call(stack[-1], arguments)
                at += 1
            elif opcode == 0x85:
                stack[-1] = (stack[-1],)
                at += 1
            elif opcode == 0x86:
                stack[-2:] = [(stack[-2], stack[-1])]
                at += 1
            elif opcode == 0x4D:  # M
                push(data[at + 1] | data[at + 2] << 8)
                at += 3
            elif opcode == 0x4A:  # J
                push(_SIGNED(data, at + 1)[0])
                at += 5
            elif opcode == 0x51:  # Q
                stack[-1] = self.persistent(stack[-1])
                at += 1
            elif opcode == 0x89:
                push(False)
                at += 1
            elif opcode == 0x29:  # )
                push(())
                at += 1
            else:
                break
            done += 1
        self.position = self._buffer_start + at
        return done

    def skip(self, length: int) -> int:
        start = self.position
        if length < 0 or start + length > self.region.size:
            raise BadInput(f"the pickle ends early: {CUT_SHORT}")
        self.position += length
        return start

    def take(self, length: int) -> bytes:
        at = self.position - self._buffer_start
        if 0 <= at <= at + length <= len(self._buffer):
            self.position += length
            return self._buffer[at : at + length]
        start = self.skip(length)
        if length > _BUFFER_BYTES:
            return self.region.read(start, length)
        self._buffer, self._buffer_start = self.region.read(start, min(_BUFFER_BYTES, self.region.size - start)), start
        return self._buffer[:length]

    def number(self, length: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(length), "little", signed=signed)

    def line(self) -> bytes:
        start, length = self.position, 64
        while (end := (ahead := self.take(min(length, self.region.size - start))).find(b"\n")) < 0:
            if len(ahead) < length:
                raise BadInput(f"the pickle ends early: {CUT_SHORT}")
            self.position, length = start, 4 * length
        self.position = start + end + 1
        return ahead[:end]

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

    def again(self, value: Any) -> Any:
        if type(value) in _CONTAINERS:
            self.shared[id(value)] = value
        return value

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


def _refuse_endless_unfolding(shared: dict[int, Any]) -> None:
    """Containers inside each other twice over are small in a pickle. Walking, hashing or printing one never ends."""
    sizes: dict[int, int] = {}

    def unfolded(container: Any, depth: int) -> int:
        if id(container) not in sizes:
            sizes[id(container)] = 1  # ends a cycle
            inside = container.values() if type(container) is dict else container
            nested = [member for member in inside if type(member) in _CONTAINERS] if depth < limits.NESTING else []
            sizes[id(container)] = len(container) + sum([unfolded(member, depth + 1) for member in nested])
        return sizes[id(container)]

    if any(unfolded(container, 0) > _MOST_OPERATIONS for container in shared.values()):
        raise BadInput(f"the pickle's shared containers unfold past the limit of {_MOST_OPERATIONS:,} values")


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
    b"2": lambda p: p.again(p.stack[-1]),
    b"g": lambda p: p.again(p.memo[int(p.line())]),
    b"h": lambda p: p.again(p.memo[p.number(1)]),
    b"j": lambda p: p.again(p.memo[p.number(4)]),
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
