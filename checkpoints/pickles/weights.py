"""Chooses the set of weights in an unpickled object, and flattens it to a state dict."""

import re
from collections.abc import Iterator
from typing import Any

from zoo.checkpoints import limits
from zoo.checkpoints.checkpoint import Checkpoint, Packed, TorchName, listing
from zoo.checkpoints.dtypes import DTYPES, QSCHEMES
from zoo.checkpoints.pickles import containers
from zoo.checkpoints.pickles.machine import Call, Global
from zoo.checkpoints.pickles.tensors import TensorReader
from zoo.checkpoints.tensor import Tensor
from zoo.errors import BadInput

WHOLE_FILE = "."
AS_SAVED, ROOT = "\0", "\0root"  # A key that no user can type, for a model's inputs; and the entry of a saved tuple.
# In order of preference, with case and separators removed.
_WRAPPERS = (
    *("statedict", "modelstatedict", "modelstate", "modelweights", "modeldict", "model", "module", "net"),
    *("network", "netstatedict", "params", "weights", "blobs"),
)
_AVERAGED = re.compile(r"(^|[_.-])(ema|swa|avg|averaged|shadow)([_.-]|$|model)|model_?ema", re.I)
_TRAINING_STATE = re.compile(
    r"(^|[_.-])(opt|optim|optimi[sz]ers?|schedulers?|scaler|amp|rng|random_states?|callbacks|loops|hparams"
    r"|hyper_parameters|args|cfg|config|history|metrics|losses)([_.-]|\d|$)",
    re.I,
)
_LAYER_PARTS = ("weight", "bias", "kernel")
_MOST_CIRCLES = 5_000
_PLAIN = (bool, int, float, str, type(None))


class SeveralSets(BadInput):
    """The file has no one set of weights that is clearly the model's."""


class NoTensors(BadInput):
    pass


def find_weights(
    root: Any,
    reader: TensorReader,
    key: str | None,
    script_members: containers.ScriptMembers | None = None,
    flat: bool = False,
) -> Checkpoint:
    """`flat` says that the root is known to be a state dict, all of whose entries count."""
    refuse_zero_partition(root)
    search = _Search(reader, script_members)
    if key == AS_SAVED:
        return search.as_saved({"tensor": root} if reader.is_tensor(root) else root)
    if flat and key is None:
        entries = {str(name): search.entry(name, value, 0) for name, value in containers.members(root).items()}
        return Checkpoint(entries, search.module_metadata(root))
    return search.run(root, key)


def refuse_zero_partition(root: Any) -> None:
    """These files of DeepSpeed's would otherwise give flat slices or empty placeholders."""
    inside = containers.as_dict(root) or {}
    optimizer = containers.as_dict(inside.get("optimizer_state_dict")) or {}
    config = containers.as_dict(inside.get("ds_config")) or {}
    stage = (containers.as_dict(config.get("zero_optimization")) or {}).get("stage")
    if "partition_count" in optimizer or (stage == 3 and "param_shapes" in inside):
        raise BadInput(
            "it is one rank's file of a DeepSpeed ZeRO checkpoint, whose weights are cut up among all the "
            "*_optim_states.pt files. Give the folder that holds them all."
        )


class _Search:
    def __init__(self, reader: TensorReader, script_members: containers.ScriptMembers | None) -> None:
        self.reader, self.script_members = reader, script_members
        self.entries: dict[str, Any] = {}
        self.skipped: list[str] = []
        self.other_sets: list[str] = []
        self.passed_over: list[str] = []  # by a key, so the user needs no warning
        self.plain_values: set[str] = set()
        self.holding: dict[int, bool] = {}
        self.unfolded: dict[tuple[int, bool], int] = {}
        self.classes: dict[int, list[str]] = {}
        self.visits = self.circles = 0

    def run(self, root: Any, key: str | None) -> Checkpoint:
        if self.reader.is_tensor(root):
            root = {"tensor": root}
        if not self.holds_tensors(root):
            found = listing(containers.classes_in(root)) or "plain values"
            raise NoTensors(f"the pickle holds no tensors, only {found}")
        path, chosen = self.choose("", root, False) if key is None else (key, self.follow(root, key))
        self.flatten("", chosen, (), whole=key == WHOLE_FILE)
        # Quantized modules save a missing bias as None, and older ones their scale as a number.
        if not any(tensor.quantization for tensor in Checkpoint(self.entries).values()):
            self.skipped += sorted(self.plain_values)
            self.entries = {name: entry for name, entry in self.entries.items() if name not in self.plain_values}
        checkpoint = Checkpoint(self.entries, self.module_metadata(chosen), key=path or None)
        checkpoint.other_sets = self.other_sets
        checkpoint.skipped += self.passed_over
        checkpoint.skip(self.skipped)
        if pieces := self.reader.pieces:
            checkpoint.pieces = {name: pieces[tensor] for name, tensor in checkpoint.items() if tensor in pieces}
        if self.other_sets:
            checkpoint.skipped += self.other_sets
            checkpoint.warnings.append(
                f"took the weights under {path or 'the top level'}; it also has {listing(self.other_sets)}. "
                "Choose with --key (key= in Python)."
            )
        if self.reader.densified:
            checkpoint.warnings.append(f"{self.reader.densified} sparse tensors were read as dense ones")
        return checkpoint

    def as_saved(self, root: Any) -> Checkpoint:
        """With its numbers, text and nesting. What holds an object is skipped."""
        inside = containers.as_dict(root) or containers.as_dict(containers.members(root).get("data"))  # a tokenizer's
        for name, value in ({ROOT: root} if inside is None else inside).items():
            self.look_ahead(value, 0, plain_too=True)
            try:
                self.add(_label(name), self.entry(_label(name), value, 0))
            except BadInput:
                self.skipped.append(_label(name))
        return Checkpoint(self.entries, key=AS_SAVED, skipped=self.skipped)

    def members(self, value: Any) -> dict[Any, Any]:
        if containers.is_module(value):
            return containers.module_members(value, self.script_members)
        return containers.members(value)

    def holds_tensors(self, value: Any, depth: int = 0) -> bool:
        if self.reader.is_tensor(value):
            return True
        if isinstance(value, (*_PLAIN, Global)):
            return False
        limits.check_nesting(depth)
        if id(value) not in self.holding:
            self.holding[id(value)] = False  # ends a cycle
            inside = containers.members(value).values()
            self.holding[id(value)] = any([self.holds_tensors(member, depth + 1) for member in inside])  # noqa: C419
        return self.holding[id(value)]

    def is_training_state(self, name: str, value: Any) -> bool:
        inside = containers.members(value)
        if "param_groups" in inside:
            return True
        has_layers = containers.is_module(value) or any(str(key).endswith(_LAYER_PARTS) for key in inside)
        return bool(_TRAINING_STATE.search(name)) and not has_layers

    def choose(self, path: str, value: Any, wrapped: bool, depth: int = 0) -> tuple[str, Any]:
        """Descend through wrappers to the container that is the state dict."""
        limits.check_nesting(depth)
        if containers.is_module(value) or self.module_metadata(value):
            return path, value
        inside = {_label(key): member for key, member in self.members(value).items()}
        direct = [name for name, member in inside.items() if self.reader.is_tensor(member)]
        sets = [
            name
            for name, member in inside.items()
            if not self.reader.is_tensor(member)
            and self.holds_tensors(member)
            and not self.is_training_state(name, member)
        ]
        wrappers = sorted((name for name in sets if _squeezed(name) in _WRAPPERS), key=_preference)
        if not sets or any("." in name or name in _LAYER_PARTS for name in direct):
            return path, value
        if not wrappers:
            raw = [name for name in sets if not _AVERAGED.search(name)] or sets
            state_dicts = [name for name in raw if self.looks_like_state_dict(inside[name])]
            if any(self.is_weight(name, inside[name]) for name in direct):
                return path, value
            if len(state_dicts) > 1 and not wrapped:
                names = listing([_joined(path, name) for name in sets], 20)
                raise SeveralSets(
                    f"it holds several sets of weights: {names}. Choose one with --key (key= in Python), "
                    f"or take them all with --key {WHOLE_FILE}"
                )
            wrappers = state_dicts if len(state_dicts) == 1 and not wrapped else raw
            if len(wrappers) > 1 or (wrapped and not state_dicts) or self.is_layer(inside[wrappers[0]]):
                return path, value
        for name, member in inside.items():
            if name != wrappers[0] and name in sets:
                self.other_sets.append(_joined(path, name))
            elif name != wrappers[0]:
                self.skipped.append(self.described(_joined(path, name), member))
        is_wrapper = _squeezed(wrappers[0]) in _WRAPPERS
        return self.choose(_joined(path, wrappers[0]), inside[wrappers[0]], is_wrapper, depth + 1)

    def looks_like_state_dict(self, value: Any) -> bool:
        if containers.is_module(value) or self.module_metadata(value):
            return True
        inside = self.members(value)
        return any(
            _squeezed(str(key)) in _WRAPPERS or ("." in str(key) and self.reader.is_tensor(member))
            for key, member in inside.items()
        )

    def is_layer(self, value: Any) -> bool:
        """One layer of a nested tree of parameters, whose own name belongs in the tensors' names."""
        return type(value) is dict and any(part in value for part in _LAYER_PARTS)

    def is_weight(self, name: str, value: Any) -> bool:
        """As opposed to a loss, a step count or a random state beside the weights."""
        return not _TRAINING_STATE.search(name) and self.tensor(name, value).size > 1

    def follow(self, root: Any, key: str) -> Any:
        value, rest = root, "" if key == WHOLE_FILE else key
        while rest:
            inside = {_label(name): member for name, member in self.members(value).items()}
            sets = [name for name, member in inside.items() if self.holds_tensors(member)]
            sets = [name for name in sets if not self.reader.is_tensor(inside[name])]
            step = max((name for name in sets if name and f"{rest}.".startswith(f"{name}.")), key=len, default=None)
            if step is None:
                choices = f"Its sets: {listing(sets, 20)}" if sets else "It has one set: leave --key out"
                raise BadInput(f"it has no set of weights under {key!r}. {choices}.")
            self.passed_over += [_joined(key[: -len(rest)].rstrip("."), name) for name in inside if name != step]
            value, rest = inside[step], rest[len(step) + 1 :]
        return value if key == WHOLE_FILE else self.choose(key, value, True)[1]

    def flatten(self, prefix: str, value: Any, ancestors: tuple[int, ...], whole: bool, module: bool = False) -> None:
        limits.check_nesting(len(ancestors))
        if id(value) in ancestors:
            self.circles += 1
            if self.circles > _MOST_CIRCLES:
                raise BadInput(f"its containers hold each other more often than the limit of {_MOST_CIRCLES:,}")
            return
        if ancestors:
            self.look_ahead(value, len(ancestors))
        if containers.is_module(value):
            containers.refuse_quantized_module(value)
            module = True
            outside = containers.outside_state_dict(value, self.script_members)
            self.skipped += [_joined(prefix, _label(key)) for key in outside if self.holds_tensors(outside[key])]
        for key, member in self.members(value).items():
            self.visit()
            name = _joined(prefix, _label(key))
            if self.reader.is_tensor(member):
                self.add(name, tensor := self.tensor(name, member))
                self.skipped += [f"{name}.{attribute}" for attribute in self.reader.attached.get(tensor, ())]
            elif module:
                if self.holds_tensors(member):
                    self.flatten(name, member, (*ancestors, id(value)), whole, module)
            elif self.is_state_entry(name, member):
                self.add(name, self.entry(name, member, 0))
            elif not self.holds_tensors(member):
                if member is None or (name.endswith(("scale", "zero_point")) and isinstance(member, int | float)):
                    self.add(name, member)
                    self.plain_values.add(name)
                else:
                    self.skipped.append(self.described(name, member))
            elif not whole and not prefix and self.is_training_state(name, member):
                self.skipped.append(self.described(name, member))
            elif not whole and not prefix and _AVERAGED.search(name):
                self.other_sets.append(name)
            else:
                self.flatten(name, member, (*ancestors, id(value)), whole)

    def is_state_entry(self, name: str, value: Any) -> bool:
        """Something other than a tensor that `load_state_dict` expects back."""
        if isinstance(value, Global):
            return _torch_name(value) is not None
        if isinstance(value, Call) and value.path == "torch.ScriptObject":
            return True
        if name.endswith("_extra_state") or (type(value) is tuple and self.holds_tensors(value)):
            self.look_ahead(value, 0, plain_too=True)
            return all(map(self.is_plain, self.walk(value, 0)))
        return False

    def walk(self, value: Any, depth: int) -> Iterator[Any]:
        limits.check_nesting(depth)
        self.visit()
        if type(value) in (tuple, list) or (type(value) is dict and all(isinstance(k, str | int) for k in value)):
            for member in containers.members(value).values():
                yield from self.walk(member, depth + 1)
        else:
            yield value

    def is_plain(self, value: Any) -> bool:
        return isinstance(value, _PLAIN) or self.reader.is_tensor(value) or _torch_name(value) is not None

    def entry(self, name: str, value: Any, depth: int) -> Any:
        limits.check_nesting(depth)
        self.visit()
        if self.reader.is_tensor(value):
            return self.tensor(name, value)
        if isinstance(value, Call) and value.path == "torch.ScriptObject":
            return Packed(str(value.state[1]), self.entry(name, value.state[0], depth + 1))
        if type(value) in (tuple, list):
            return type(value)(self.entry(name, member, depth + 1) for member in value)
        if isinstance(value, Call) and value.path == "collections.OrderedDict":
            value = containers.as_dict(value)
        if type(value) is dict and all(isinstance(key, str | int) for key in value):
            return {key: self.entry(name, member, depth + 1) for key, member in value.items()}
        if not self.is_plain(value):
            raise BadInput(f"{self.described(name, value)} holds an object that can't be rebuilt without running code")
        return _torch_name(value) or (str(value) if isinstance(value, str) else value)

    def tensor(self, name: str, value: Any) -> Tensor:
        try:
            return self.reader.read(value)
        except BadInput as error:
            separator = " " if str(error).startswith(("is ", "has ")) else ": "
            raise BadInput(f"the tensor {name!r}{separator}{error}") from error

    def described(self, name: str, value: Any) -> str:
        if id(value) not in self.classes:
            self.classes[id(value)] = containers.classes_in(value)
        return f"{name} ({', '.join(self.classes[id(value)])})" if self.classes[id(value)] else name

    def add(self, name: str, entry: Any) -> None:
        if name in self.entries:
            raise BadInput(f"two tensors have the name {name!r}")
        self.entries[name] = entry
        limits.check_count(len(self.entries))

    def look_ahead(self, value: Any, depth: int, plain_too: bool = False) -> int:
        """The visits that a container will take, without making them, so that too many are refused at once."""
        if (known := (id(value), plain_too)) not in self.unfolded and depth <= limits.NESTING:
            self.unfolded[known] = 0  # ends a cycle
            inside = self.members(value).values()
            if plain_too:
                nested = [member for member in inside if type(member) in (list, tuple, dict)]
            else:
                nested = [item for item in inside if self.holds_tensors(item) and not self.reader.is_tensor(item)]
            self.unfolded[known] = len(inside) + sum([self.look_ahead(item, depth + 1, plain_too) for item in nested])
            limits.check_count(self.unfolded[known], spare=limits.TENSORS)
        return self.unfolded.get(known, 0)

    def visit(self) -> None:
        """Shared containers can make a small pickle unfold without end."""
        self.visits += 1
        limits.check_count(self.visits, spare=limits.TENSORS)

    def module_metadata(self, value: Any) -> dict[str, Any] | None:
        if not isinstance(value, Call) or containers.as_dict(value) is None:
            return None
        modules = containers.as_dict(containers.attributes(value).get("_metadata")) or {}
        return {
            _label(name): {_label(key): fact for key, fact in facts.items() if isinstance(fact, _PLAIN)}
            for name, info in modules.items()
            if (facts := containers.as_dict(info)) is not None
        } or None


def _label(key: Any) -> str:
    if type(key) is str:
        return key
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    return key.path if isinstance(key, Global | Call) else str(key)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _preference(name: str) -> int:
    return _WRAPPERS.index(_squeezed(name))


def _torch_name(value: Any) -> TorchName | None:
    name = value.path.removeprefix("torch.") if isinstance(value, Global) and value.path.startswith("torch.") else ""
    return TorchName(name) if name in DTYPES or name in QSCHEMES else None
