"""Runs an ONNX graph in ONNX Runtime, on the CPU or on the CUDA provider."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput, GpuUnavailable, ZooError, blaming
from zoo.models.batch import Batch
from zoo.validate.backends.onnx import locating
from zoo.validate.backends.onnx.structure import narrow_arithmetic, read_graph
from zoo.validate.backends.onnx.true_float16 import has_float16, rounding_each_node, unoptimized
from zoo.validate.backends.onnx.unrounding import NoFloatForm, unrounded, with_constants
from zoo.validate.core.runtime import HALVES, Observation, Profile, Refused, RunFailed, Runtime, Setup, Tensors
from zoo.validate.devices import accelerators, flags
from zoo.validate.devices.accelerators import is_gpu

_SIZE_GUARD = "size_guard/"  # zoo's graphs fail in a node of this name at sizes that they were not exported for
# The provider can't do without cuDNN. These choose its fallback engines, and attention that is not fused.
_PLAIN_KERNELS = {"cudnn_conv_algo_search": "DEFAULT", "sdpa_kernel": 16}
Feed = dict[str, np.ndarray]
_TYPES = {"float": np.float32, "double": np.float64}


class OnnxRuntime(Runtime):
    executor = "onnxruntime"
    why_no_layers = "ONNX Runtime fuses the layers"
    why_no_generation = None

    def __init__(
        self,
        path: Path,
        device: torch.device = accelerators.CPU,
        precision: str = "fp32",
        algorithms: str = "reproducible",
        changed: onnx.ModelProto | None = None,
        plain_kernels: bool = False,
    ) -> None:
        """A `changed` graph runs in the place of the file's, with the same side files."""
        super().__init__()
        check_precision(precision)
        self.path, self.device, self.precision, self.algorithms = path, device, precision, algorithms
        self.plain_kernels = plain_kernels
        self.changed, self._narrow = changed, None if changed else narrow_arithmetic(read_graph(path))
        self.stored_type = HALVES.get(self._narrow or "")
        self.session = self.open_session(changed)
        self._placement_checked = not is_gpu(device)
        self.takes_any_batch_size = not any(
            isinstance(next(iter(one.shape), ""), int) for one in self.session.get_inputs()
        )
        self._fed: list[Feed] | None = None  # while it is being prepared for timing

    @property
    def arithmetic(self) -> str:
        return self._narrow or self.precision

    def float_copy(self) -> "OnnxRuntime | None":
        try:
            graph = self._narrow and unrounded(read_graph(self.path))
            return OnnxRuntime(self.path, accelerators.CPU, "fp32", self.algorithms, graph) if graph else None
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
            yield (
                flags.CUDNN,
                OnnxRuntime(self.path, self.device, self.precision, self.algorithms, self.changed, True),
            )

    def compute(self, feed: Feed) -> list[Any]:
        """In the types that the graph declares. What is timed is `session`, as a user would run it."""
        if not self._placement_checked:
            refuse_cpu_fallback(self._trace(feed, runs=1))
            self._placement_checked = True
        if self._fed is not None:
            self._fed.append(feed)
            return list(self.session.run(None, feed))
        return list((self._in_true_float16 or self.session).run(None, feed))

    @cached_property
    def _in_true_float16(self) -> Any:
        if not (self._narrow and self.device.type == "cpu" and has_float16(graph := read_graph(self.path))):
            return None
        self.note("each float16 result was rounded, as on a GPU. ONNX Runtime's CPU provider alone would use float32")
        return self.open_session(rounding_each_node(graph), unoptimized())

    def open_session(self, changed: onnx.ModelProto | None, options: onnxruntime.SessionOptions | None = None) -> Any:
        options = options or onnxruntime.SessionOptions()
        model = changed.SerializeToString() if changed else str(self.path)
        if changed:
            folder = str(self.path.absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        providers: list[Any] = ["CPUExecutionProvider"]
        if is_gpu(self.device):
            provider = required_provider(self.device)
            onnxruntime.preload_dlls()
            search = "HEURISTIC" if self.algorithms == "reproducible" else "EXHAUSTIVE"
            settings: dict[str, Any] = {"device_id": self.device.index, "use_tf32": int(self.precision == "tf32")}
            settings |= _PLAIN_KERNELS if self.plain_kernels else {"cudnn_conv_algo_search": search}
            providers = [(provider, settings)]
        with blaming(f"ONNX Runtime can't load {self.path.name}"):
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
        if is_gpu(self.device) and session.get_providers()[0] != providers[0][0]:
            raise GpuUnavailable(
                "ONNX Runtime's CUDA provider did not start. It needs matching CUDA and cuDNN libraries."
            )
        return session

    def run(self, setup: Setup) -> Observation:
        feeds = self.feeds(setup.batch)
        pairs = (zip(item.shape, feeds[0][item.name].shape, strict=False) for item in self.session.get_inputs())
        has_other_sizes = any(isinstance(fixed, int) and fixed != size for sizes in pairs for fixed, size in sizes)
        with running(f"fails in {self.path.name} on a batch of shape {setup.batch.shape}", has_other_sizes):
            pieces = [self.compute(feed) for feed in feeds]
            joined = [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*pieces, strict=True)]
            names = [output.name for output in self.session.get_outputs()]
            return Observation({name: torch.tensor(values) for name, values in zip(names, joined, strict=True)})

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(without_copies([self], lambda: self.run(setup)))

    def why_not(self, stage: str) -> str | None:
        return "an ONNX graph has no backward pass" if stage == "training" else None

    def nudged(self, setup: Setup, tensors: Tensors) -> Observation:
        return self.with_values(tensors).run(setup)

    def with_values(self, tensors: Tensors) -> "OnnxRuntime":
        """Only a float copy can hold them. Of several graphs, each one's tensors have its file's name before theirs."""
        values = {name.removeprefix(f"{self.path.name}: "): held.numpy() for name, held in tensors.items()}
        graph = self.changed and with_constants(self.changed, values)
        return OnnxRuntime(self.path, self.device, self.precision, self.algorithms, graph) if graph else self

    def first_differing_layer(
        self, reference: Runtime, setup: Setup, limit: float, fed: Batch | None = None
    ) -> str | None:
        """`fed` is the graph's batch, where it takes more than the model does."""
        with suppress(ZooError), blaming("a graph may run only when it is optimized"):
            feed = self.feeds(fed or setup.batch)[0]
            setup = replace(setup, batch=setup.batch.rows(slice(len(next(iter(feed.values()))))))
            graph, makers = locating.showing_every_value(self.changed or read_graph(self.path), not is_gpu(self.device))
            values = dict(zip(makers, self.open_session(graph, unoptimized()).run(list(makers), feed), strict=True))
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
            session = self.open_session(self.changed, options)
            with blaming(f"{self.path.name} fails"):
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


def required_provider(device: torch.device) -> str:
    if (name := accelerators.ACCELERATORS[device.type].ONNX_PROVIDER) not in onnxruntime.get_available_providers():
        raise GpuUnavailable("this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use --device cpu.")
    return name


@contextmanager
def running(how: str, may_refuse: bool = False) -> Iterator[None]:
    try:
        with blaming(how):
            yield
    except BadInput as error:
        is_refused = may_refuse or _SIZE_GUARD in str(error.__cause__)
        raise (Refused(f"the graph {error}") if is_refused else RunFailed(str(error))) from error.__cause__


def check_precision(precision: str) -> None:
    if precision not in ("fp32", "tf32"):
        raise BadInput(f"an ONNX graph has its own precision: convert it with --dtype, not --precision {precision}.")


def refuse_cpu_fallback(events: list[dict[str, Any]]) -> None:
    """Arithmetic on shapes is on the CPU by design. Work on more than a few values is a fallback."""
    on_cpu = {
        details["op_name"]
        for details in (event.get("args", {}) for event in events)
        if details.get("provider") == "CPUExecutionProvider" and int(details.get("output_size", 0)) > 256
    }
    if on_cpu:
        raise GpuUnavailable(
            f"ONNX Runtime would run {listing(sorted(on_cpu))} on the CPU, not the GPU. Use --device cpu."
        )


def as_input(tensor: torch.Tensor, declared: str) -> np.ndarray:
    name = declared.removeprefix("tensor(").removesuffix(")")
    values = tensor.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy().astype(_TYPES.get(name, name))
