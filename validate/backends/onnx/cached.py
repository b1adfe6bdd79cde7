"""Graphs for generation, with the names that Optimum and onnxruntime-genai use. docs/tasks.md lists them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.batch import Batch
from zoo.tasks.decoding import Generated, NoCache
from zoo.tasks.signatures import BRANCH, PAST, PRESENT
from zoo.validate.backends.onnx.session import OnnxRuntime, as_input, running, without_copies
from zoo.validate.core.runtime import Observation, Runtime, Setup, Steps, Tensors, Work

_CACHED_TOKENS = 2  # at the end of a batch, where the only runs of an int8 graph are those that measure it


class _Decoding:
    """One generation. The second graph, if there is one, takes over once there is a cache."""

    def __init__(self, graphs: Sequence[OnnxRuntime], context: dict[str, torch.Tensor]) -> None:
        self.graphs, self.context = graphs, context
        self.cache: dict[str, np.ndarray] = {}
        self.outputs: dict[str, np.ndarray] = {}  # of the last step, without the cache

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        graph = self.graphs[-1] if self.cache else self.graphs[0]
        wanted, count = graph.session.get_inputs(), tokens.shape[1]
        takes_one = len(self.graphs) > 1 or any(item.name == BRANCH for item in wanted)
        if self.cache and takes_one and count > 1:
            ends = range(mask.shape[1] - count + 1, mask.shape[1] + 1)
            return torch.cat(
                [self(tokens[:, [at]], mask[:, :end], positions[:, [at]]) for at, end in enumerate(ends)], 1
            )
        known = {"input_ids": tokens, "attention_mask": mask, "decoder_attention_mask": mask, "position_ids": positions}
        known |= self.context | {BRANCH: torch.tensor([bool(self.cache)])}
        known["cache_position"] = torch.arange(mask.shape[1] - count, mask.shape[1])
        if unknown := [item.name for item in wanted if item.name not in known and not item.name.startswith(PAST)]:
            raise BadInput(f"{graph.path.name} takes {listing(unknown)}, which zoo does not know how to give")
        feed = {item.name: as_input(known[item.name], item.type) for item in wanted if item.name in known}
        for item in (item for item in wanted if item.name.startswith(PAST)):
            if item.name not in self.cache and not all(isinstance(size, int) for size in item.shape[1::2]):
                raise BadInput(f"{graph.path.name} does not say how many heads {item.name} has, and of what size")
            empty = torch.zeros(len(tokens), item.shape[1], 0, item.shape[3]) if item.name not in self.cache else None
            feed[item.name] = self.cache[item.name] if empty is None else as_input(empty, item.type)
        with running(f"fails in {graph.path.name} on {count} new tokens after {mask.shape[1] - count}"):
            names = [item.name for item in graph.session.get_outputs()]
            results = dict(zip(names, graph.compute(feed), strict=True))
        # After the first step, some graphs return the encoder's keys and values empty, or not at all.
        self.cache |= {
            PAST + name.removeprefix(PRESENT): held
            for name, held in results.items()
            if name.startswith(PRESENT) and held.size
        }
        self.outputs = {name: held for name, held in results.items() if not name.startswith(PRESENT)}
        return torch.tensor(self.outputs.get("logits", next(iter(self.outputs.values()))))


class CachedRuntime(Runtime):
    """A decoder with a cache, and its encoder if it has one."""

    executor = OnnxRuntime.executor
    why_no_layers = OnnxRuntime.why_no_layers
    why_no_generation = None

    def __init__(self, decoders: Sequence[OnnxRuntime], encoder: OnnxRuntime | None = None) -> None:
        super().__init__()
        self.decoders, self.encoder, self.graphs = decoders, encoder, [*filter(None, [encoder]), *decoders]
        for graph in self.graphs:
            self.notes += graph.notes
            graph.notes, graph.gaps = self.notes, self.gaps
        self.device, self.precision = decoders[0].device, decoders[0].precision
        self.stored_type = next(filter(None, (graph.stored_type for graph in self.graphs)), None)

    @property
    def arithmetic(self) -> str:
        used = {graph.arithmetic for graph in self.graphs}
        return next((name for name in ("int8", "bf16", "fp16") if name in used), self.precision)

    @property
    def device_name(self) -> str:
        return self.decoders[0].device_name

    def why_not(self, stage: str) -> str | None:
        return self.decoders[0].why_not(stage)

    def float_copy(self) -> Runtime | None:
        if self.arithmetic == self.precision:
            return None
        copies = [graph if graph.arithmetic == self.precision else graph.float_copy() for graph in self.graphs]
        if len(floats := [copy for copy in copies if copy]) < len(copies):
            return None
        return self._of(floats)

    def without_library_kernels(self) -> Iterator[tuple[str, Runtime]]:
        for pairs in zip(*(graph.without_library_kernels() for graph in self.graphs), strict=False):
            yield pairs[0][0], self._of([graph for _, graph in pairs])

    def nudged(self, setup: Setup, tensors: Tensors) -> Observation:
        return self._of([graph.with_values(tensors) for graph in self.graphs]).run(setup)

    def _of(self, graphs: list[OnnxRuntime]) -> "CachedRuntime":
        return CachedRuntime(graphs[1:], graphs[0]) if self.encoder else CachedRuntime(graphs)

    def repeating(self, setup: Setup) -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(without_copies(self.graphs, lambda: self.run(setup)))

    def takes(self, batch: Batch) -> bool:
        names = {item.name for item in self.decoders[0].session.get_inputs()}
        return "position_ids" in names or "position_ids" not in batch.inputs

    def run(self, setup: Setup) -> Observation:
        inputs, side = setup.batch.tensors, "decoder_" if self.encoder else ""
        if (tokens := inputs.get(f"{side}input_ids")) is None:
            raise BadInput(
                f"{self.decoders[0].path.name} is a graph for generation, and the batch has no {side}input_ids"
            )
        mask = inputs.get(f"{side}attention_mask", torch.ones_like(tokens))
        positions = inputs.get(f"{side}position_ids", torch.arange(tokens.shape[1]).expand(tokens.shape))
        decoding, length = self._started(setup.batch.for_the_encoder), tokens.shape[1]
        cached = min(_CACHED_TOKENS, length - 1) if self.arithmetic == "int8" and self._has_a_cache else 0
        parts = []
        for start, end in zip([0, *range(length - cached, length)], range(length - cached, length + 1), strict=True):
            decoding(tokens[:, start:end], mask[:, :end], positions[:, start:end])
            parts.append(decoding.outputs)
        outputs = {name: torch.tensor(np.concatenate([part[name] for part in parts], 1)) for name in parts[0]}
        states = decoding.context.get("encoder_hidden_states")
        return Observation(outputs | ({} if states is None else {"encoder_last_hidden_state": states}))

    def generate(self, setup: Setup, source: Batch | None, work: Work, decided: Steps | None = None) -> Generated:
        if not self._has_a_cache:
            raise NoCache("the decoder's graph takes no past_key_values")
        return work(self._started(source))

    def first_differing_layer(self, reference: Runtime, setup: Setup, limit: float) -> str | None:
        if self.encoder:
            return None
        tokens = setup.batch.inputs["input_ids"]
        given = {"position_ids": torch.arange(tokens.shape[1]).expand(tokens.shape)}
        for item in (item for item in self.decoders[0].session.get_inputs() if item.name.startswith(PAST)):
            given[item.name] = torch.zeros(len(tokens), item.shape[1], 0, item.shape[3])
        fed = replace(setup.batch, inputs=given | {BRANCH: torch.tensor([False])} | setup.batch.inputs)
        return self.decoders[0].first_differing_layer(reference, setup, limit, fed)

    @property
    def _has_a_cache(self) -> bool:
        return takes_a_cache(self.decoders[-1])

    def _started(self, source: Batch | None) -> _Decoding:
        if self.encoder is None or source is None:
            return _Decoding(self.decoders, {})
        states = next(iter(self.encoder.run(Setup(source, {})).outputs.values()))
        mask = source.inputs.get("attention_mask") if "input_ids" in source.inputs else None
        mask = torch.ones(states.shape[:2], dtype=torch.long) if mask is None else mask
        return _Decoding(self.decoders, {"encoder_hidden_states": states, "encoder_attention_mask": mask})


def takes_a_cache(graph: OnnxRuntime) -> bool:
    return any(item.name.startswith(PAST) for item in graph.session.get_inputs())
