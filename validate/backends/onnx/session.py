"""Runs an ONNX graph in ONNX Runtime."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, ZooError, blaming
from zoo.models.batch import Batch
from zoo.models.onnx.graph import read_graph, read_outline
from zoo.models.paging import return_free_memory
from zoo.validate.backends.onnx import locating
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.structure import narrow_arithmetic
from zoo.validate.backends.onnx.true_float16 import has_float16
from zoo.validate.backends.onnx.unrounding import NoFloatForm, unrounded, with_constants
from zoo.validate.backends.onnx.values import as_tensor, named_arrays
from zoo.validate.core.findings import Gap
from zoo.validate.core.runtime import HALVES, Observation, Profile, Refused, RunFailed, Runtime, Setup, Tensors
from zoo.validate.devices import flags
from zoo.validate.devices.accelerators import is_gpu

_SIZE_GUARD = "size_guard/"  # zoo's graphs fail in a node of this name at sizes that they were not exported for
Feed = dict[str, np.ndarray]
_TYPES = {"float": np.float32, "double": np.float64}
_ON_THE_CPU = Provider()


class OnnxRuntime(Runtime):
    executor = "onnxruntime"
    why_no_layers: str | None = "ONNX Runtime fuses the layers"
    why_no_generation = None

    def __init__(
        self,
        path: Path,
        provider: Provider = _ON_THE_CPU,
        changed: onnx.ModelProto | None = None,
        is_unrounded: bool = False,
    ) -> None:
        """A `changed` graph runs in the place of the file's, with the same side files."""
        super().__init__()
        self.path, self.provider, self.changed, self.is_unrounded = path, provider, changed, is_unrounded
        self.device, self.precision = provider.device, provider.precision
        self._narrow = None if is_unrounded else narrow_arithmetic(changed or read_outline(path))
        self.stored_type = HALVES.get(self._narrow or "")
        self.session = self._session()
        return_free_memory()
        self._placement_checked = provider.is_cpu
        self.takes_any_batch_size = not any(
            isinstance(next(iter(one.shape), ""), int) for one in self.session.get_inputs()
        )
        self._fed: list[Feed] | None = None  # while it is being prepared for timing

    def model(self) -> onnx.ModelProto:
        """It is as large as the weights, and so is read when it is needed."""
        return self.changed or read_graph(self.path)

    @property
    def arithmetic(self) -> str:
        return self._narrow or self.precision

    @property
    def device_name(self) -> str:
        return self.provider.label

    def float_copy(self) -> Self | None:
        try:
            return type(self)(self.path, _ON_THE_CPU, unrounded(self.model()), True) if self._narrow else None
        except (NoFloatForm, BadInput) as error:
            self.note(f"the graph has no float32 copy, for this: {error}")
            return None

    def takes(self, batch: Batch) -> bool:
        wanted = self.session.get_inputs()
        named = {item.name: item.shape for item in wanted}
        by_name = named.keys() & batch.tensors.keys()
        return (batch.tensors.keys() <= by_name if by_name else len(wanted) == len(batch.tensors)) and all(
            size == given or not isinstance(size, int)
            for name, tensor in batch.tensors.items()
            for size, given in zip(named.get(name, ())[1:], tensor.shape[1:], strict=False)
        )

    def without_library_kernels(self) -> Iterator[tuple[str, "OnnxRuntime"]]:
        if is_gpu(self.device):
            yield flags.CUDNN, type(self)(self.path, replace(self.provider, plain_kernels=True), self.changed)

    def compute(self, feed: Feed) -> list[Any]:
        """In the types that the graph declares. What is timed is `session`, as a user would run it."""
        if not self._placement_checked:
            left = self.provider.left_to_others(self._trace(feed, runs=1))
            self.gap(Gap.of(f"operators on {self.device_name}", left, "ONNX Runtime falls back to another provider"))
            self._placement_checked = True
        if self._fed is not None:
            self._fed.append(feed)
            return list(self.session.run(None, feed))
        options = onnxruntime.RunOptions()
        if self.provider.is_cpu:  # The reference runs next, and needs the room.
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return list((self._in_true_float16 or self.session).run(None, feed, options))

    @cached_property
    def _in_true_float16(self) -> Any:
        if not (self._narrow and self.provider.is_cpu and has_float16(graph := self.model())):
            return None
        self.note("each float16 result was rounded, as on a GPU. ONNX Runtime's CPU provider alone would use float32")
        return self.provider.in_its_types(graph, self.path)

    def _session(self, options: onnxruntime.SessionOptions | None = None) -> Any:
        options = options or onnxruntime.SessionOptions()
        if self.is_unrounded:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        return self.provider.session(self.changed, self.path, options)

    def run(self, setup: Setup) -> Observation:
        feeds, names = self.feeds(setup.batch), [output.name for output in self.session.get_outputs()]
        with self.running(setup.batch, feeds[0]):
            return observed([dict(zip(names, self.compute(feed), strict=True)) for feed in feeds])

    def running(self, batch: Batch, feed: Feed) -> AbstractContextManager[None]:
        pairs = (zip(item.shape, feed[item.name].shape, strict=False) for item in self.session.get_inputs())
        has_other_sizes = any(isinstance(fixed, int) and fixed != size for sizes in pairs for fixed, size in sizes)
        return running(f"fails in {self.path.name} on a batch of shape {batch.shape}", has_other_sizes)

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(without_copies([self], lambda: self.run(setup)))

    def why_not(self, stage: str) -> str | None:
        return "an ONNX graph has no backward pass" if stage == "training" else None

    def nudged(self, setup: Setup, tensors: Tensors) -> Observation:
        return self.with_values(tensors).run(setup)

    def with_values(self, tensors: Tensors) -> "OnnxRuntime":
        """Only a float copy can hold them. Of several graphs, each one's tensors have its file's name before theirs."""
        values = {name.removeprefix(f"{self.path.name}: "): held.numpy() for name, held in tensors.items()}
        if not (self.is_unrounded and self.changed):
            return self
        return OnnxRuntime(self.path, self.provider, with_constants(self.changed, values), True)

    def first_differing_layer(
        self, reference: Runtime, setup: Setup, limit: float, fed: Batch | None = None
    ) -> str | None:
        """`fed` is the graph's batch, where it takes more than the model does."""
        with suppress(ZooError), blaming("a graph may run only when it is optimized"):
            feed = self.feeds(fed or setup.batch)[0]
            setup = replace(setup, batch=setup.batch.rows(slice(len(next(iter(feed.values()))))))
            graph, makers = locating.showing_every_value(self.model())
            session = self.provider.in_its_types(graph, self.path, is_optimized=False)
            values = dict(zip(makers, session.run(list(makers), feed), strict=True))
            if name := locating.first_overflow(values):
                self.note(f"the first result that float16 can't hold is that of {makers[name]}")
            return locating.first_differing_layer(reference, setup, values, limit)
        return None

    def feeds(self, batch: Batch) -> list[dict[str, np.ndarray]]:
        """By name, or else by order. A graph with a fixed batch size is fed in pieces."""
        wanted = self.session.get_inputs()
        names = [item.name for item in wanted]
        batch = _with_defaults(batch, names)
        given = list(batch.tensors)
        if not set(names) <= set(given) and len(names) != len(given):
            raise Refused(f"{self.path.name} takes {listing(names)}, and the model's inputs are {listing(given)}")
        sources = names if set(names) <= set(given) else given
        fixed = next(iter(wanted[0].shape), None) if wanted else None
        in_pieces = isinstance(fixed, int) and 0 < fixed < batch.size and batch.size % fixed == 0
        if in_pieces:
            self.note(f"the graph has the fixed batch size {fixed}")
        return [
            {
                item.name: as_input(piece.tensors[source], item.type)
                for item, source in zip(wanted, sources, strict=True)
            }
            for piece in (batch.pieces(fixed) if in_pieces and fixed else [batch])
        ]

    def profile(self, setup: Setup) -> Profile:
        with blaming(f"{self.path.name} fails"):
            events = self._trace(self.feeds(setup.batch)[0], runs=2)
        warm = max(event["ts"] for event in events if event["name"] == "model_run")
        seconds: Counter[str] = Counter()
        for event in events:
            if event["ts"] >= warm and event["name"].endswith("_kernel_time"):
                seconds[event["args"]["op_name"]] += event["dur"] / 1e6
        return Profile(dict(seconds), events)

    def _trace(self, feed: dict[str, np.ndarray], runs: int) -> list[dict[str, Any]]:
        """The events of a Chrome trace."""
        with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
            options = onnxruntime.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/trace"
            session = self._session(options)
            for _ in range(runs):
                session.run(None, feed)
            return list(json.loads(Path(session.end_profiling()).read_bytes()))


def without_copies(graphs: Sequence[OnnxRuntime], work: Callable[[], object]) -> Callable[[], object]:
    """The calls that `work` makes, with their inputs and outputs on the device, as torch's are when it is timed."""
    for graph in graphs:
        graph._fed = []
    work()
    bound = []
    for graph in graphs:
        feeds, graph._fed, place = graph._fed or [], None, (graph.device.type, graph.device.index or 0)
        for feed in feeds:
            binding = graph.session.io_binding()
            values = {
                name: onnxruntime.OrtValue.ortvalue_from_numpy(held.copy(), *place) for name, held in feed.items()
            }
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            for output in graph.session.get_outputs():
                binding.bind_output(output.name, *place)
            bound.append((graph.session, binding, values))
    return lambda: [session.run_with_iobinding(binding) for session, binding, _ in bound]


def _with_defaults(batch: Batch, names: list[str]) -> Batch:
    """What transformers' models assume for an input that is left out, and a graph must be given."""
    if (tokens := batch.tensors.get("input_ids")) is None or tokens.ndim != 2:
        return batch
    defaults = {"token_type_ids": torch.zeros_like(tokens), "attention_mask": torch.ones_like(tokens)}
    defaults["position_ids"] = torch.arange(tokens.shape[1]).expand(tokens.shape)
    more = {name: held for name, held in defaults.items() if name in names and name not in batch.inputs}
    return replace(batch, inputs=batch.inputs | more)


def observed(pieces: Sequence[Mapping[str, Any]], inner: Mapping[str, Any] | None = None) -> Observation:
    """Of the outputs for each piece of a batch."""
    flat = [dict(pair for name, value in piece.items() for pair in named_arrays(name, value)) for piece in pieces]
    parts = {name: [piece[name] for piece in flat] for name in flat[0]}
    outputs = {name: np.concatenate(np.atleast_1d(*held)) if held[1:] else held[0] for name, held in parts.items()}
    shown = {name: as_tensor(held) for name, held in (inner or {}).items() if isinstance(held, np.ndarray)}
    return Observation({name: as_tensor(held) for name, held in outputs.items()}, inner=shown)


def in_piece(name: str, at: int) -> str:
    return f"{name} (piece {at + 1})" if at else name


@contextmanager
def running(how: str, may_refuse: bool = False) -> Iterator[None]:
    try:
        with blaming(how):
            yield
    except BadInput as error:
        is_refused = may_refuse or _SIZE_GUARD in str(error.__cause__)
        raise (Refused(f"the graph {error}") if is_refused else RunFailed(str(error))) from error.__cause__


def as_input(tensor: torch.Tensor, declared: str) -> np.ndarray:
    name = declared.removeprefix("tensor(").removesuffix(")")
    values = tensor.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy().astype(_TYPES.get(name, name))
