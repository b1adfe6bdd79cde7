"""Sees through dicts, lists, config objects and pickled modules to what they hold."""

from collections.abc import Callable
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.pickles.machine import Call, Global, Persistent, safe_key
from zoo.errors import BadInput

# For a TorchScript class, the attributes that are parameters or buffers.
ScriptMembers = Callable[[str], set[str] | None]
_BOOKKEEPING = ("_parameters", "_buffers", "_modules", "_flat_weights")


def class_name(call: Call) -> str:
    named = call.path in ("copyreg._reconstructor", "copyreg.__newobj__") and call.arguments
    return call.arguments[0].path if named and isinstance(call.arguments[0], Global) else call.path


def attributes(call: Call) -> dict[Any, Any]:
    state = call.state
    if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):  # __dict__ and __slots__
        return (as_dict(state[0]) or {}) | state[1]
    return as_dict(state) or {}


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The items of a dict or of any subclass of it."""
    if not isinstance(value, Call):
        return value if isinstance(value, dict) else None
    if value.items is not None:
        return value.items
    given = value.arguments[-1] if value.arguments else None
    if isinstance(given, dict) and (value.path == "copyreg._reconstructor" or "dict" in value.path.lower()):
        return given
    if value.path == "collections.OrderedDict":  # Python 2 passes the items as pairs
        return {safe_key(key): item for key, item in given or ()}
    return None


def is_module(value: Any) -> bool:
    if not isinstance(value, Call):
        return False
    return value.path.startswith("__torch__.") or not {"_modules", "_parameters"}.isdisjoint(attributes(value))


def members(value: Any) -> dict[Any, Any]:
    """What any container holds, by key, index or attribute."""
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if not isinstance(value, Call):
        return value if isinstance(value, dict) else {}
    if (items := as_dict(value)) is not None:
        return items
    if value.appended:
        return dict(enumerate(value.appended))
    return attributes(value) or members(value.state if type(value.state) in (list, tuple) else value.arguments)


def module_members(module: Call, script_members: ScriptMembers | None) -> dict[Any, Any]:
    """What `state_dict()` would take from one level of a pickled module."""
    state = attributes(module)
    if module.path.startswith("__torch__."):
        wanted = script_members(module.path) if script_members else None
        if wanted is None or not state:
            return members(module)
        return {name: value for name, value in state.items() if name in wanted or is_module(value)}
    if "_parameters" not in state:  # MegEngine keeps tensors and children as plain attributes
        return {name: state[name] for name in sorted(state, key=str) if name != "_modules"}
    left_out = state.get("_non_persistent_buffers_set")
    hidden = [*(left_out.appended or ()), *(left_out.arguments or [()])[0]] if isinstance(left_out, Call) else []
    found = dict(members(state["_parameters"]))
    found |= {name: value for name, value in members(state.get("_buffers")).items() if name not in hidden}
    return found | members(state.get("_modules"))


def outside_state_dict(module: Call, script_members: ScriptMembers | None) -> dict[Any, Any]:
    """The attributes and buffers of one level of a module that `state_dict()` leaves out."""
    state, taken = attributes(module), module_members(module, script_members)
    everything = state | members(state.get("_buffers"))
    own = {id(value) for value in taken.values()}
    return {
        name: value
        for name, value in everything.items()
        if name not in taken and name not in _BOOKKEEPING and id(value) not in own and not str(name).endswith("_hooks")
    }


def refuse_quantized_module(module: Call) -> None:
    """Its packed weights are not among its parameters, so a walk would drop them unseen."""
    name = class_name(module)
    if name.startswith("torch.") and ".quantized." in name and ".reference." not in name:
        raise BadInput(f"it is a whole quantized module ({name}): save its state_dict() instead")


def classes_in(value: Any) -> list[str]:
    """The classes and functions that a skipped value names, outermost first."""
    found: dict[str, None] = {}
    pending, seen = [value], set[int]()
    while pending and len(found) < 3 and len(seen) < limits.TENSORS:
        item = pending.pop()
        if id(item) in seen or isinstance(item, Persistent):
            continue
        seen.add(id(item))
        if isinstance(item, Call | Global):
            name = class_name(item) if isinstance(item, Call) else item.path
            if not name.startswith(("collections.", "torch._utils.", "_codecs.")):
                found[name] = None
                continue
        pending.extend(reversed(members(item).values()))
    return list(found)
