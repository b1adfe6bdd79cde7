"""Runs a module eagerly. The CPU and CUDA share this code, and so do the candidate and the float64 reference."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from zoo.errors import BadInput, ZooError, blaming, brief, of_the_machine
from zoo.models.batch import Batch, keyword_names, named_outputs, takes_any_keyword
from zoo.models.paging import return_free_memory
from zoo.models.stored import is_large, stands_for_float32
from zoo.tasks.decoding import Generated, ModuleDecoder
from zoo.validate.backends.module import stock
from zoo.validate.backends.module.capture import Call, Capture, backward
from zoo.validate.backends.module.interception import (
    Gathering,
    Interceptor,
    Widening,
    by_layer,
    noting_padding,
    tracking_scope,
)
from zoo.validate.backends.module.noting import NotingBounds, NotingUses
from zoo.validate.backends.module.on_demand import OnDemand
from zoo.validate.backends.module.pairing import Pairing
from zoo.validate.backends.module.state import (
    attention_of,
    borrowed,
    float_types_of,
    placed,
    tensors_of,
    train_with_chance,
    train_without_chance,
    with_plain_attention,
)
from zoo.validate.backends.module.stepping import Stepper, all_kept, kept
from zoo.validate.backends.module.stock import OptimizerFactory
from zoo.validate.backends.module.workarounds import Workarounds
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Decision, Recorder, Replayer
from zoo.validate.core.report import WHOLE_MODEL
from zoo.validate.core.runtime import (
    HALVES,
    Observation,
    RunFailed,
    Runtime,
    Setup,
    Steps,
    Tensors,
    Watch,
    Work,
    merged,
)
from zoo.validate.core.spilling import HEAVY, budget_for
from zoo.validate.core.ties import Ties
from zoo.validate.core.values import OtherValues
from zoo.validate.core.weight_map import WeightMap
from zoo.validate.devices import accelerators, flags


class EagerRuntime(Runtime):
    """With no `dtype`, each tensor keeps its own type."""

    why_no_layers: str | None = None
    is_baseline = sees_layouts = shows_dropout = shows_operators = True
    makes_graphs = is_a_standard = False

    def __init__(
        self,
        module: nn.Module,
        device: torch.device = accelerators.CPU,
        precision: str = "fp32",
        algorithms: str = "reproducible",
        pairing: Pairing | None = None,
        make_optimizer: OptimizerFactory | None = None,
        dtype: torch.dtype | None = None,
        without: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.module, self.device, self.precision, self.algorithms = module, device, precision, algorithms
        self.pairing = pairing or Pairing({name: name for name, _ in module.named_modules()})
        self.make_optimizer, self.without, self.attention = make_optimizer, without, attention_of(module)
        self.dtype = dtype = dtype or (torch.float32 if stands_for_float32(module) else None)
        self.on_demand: OnDemand | None = None  # while it is prepared so
        self._draws: list[tuple[str, float | None]] = []
        self.stepper = Stepper(module, make_optimizer)
        self.is_baseline &= device.type == "cpu"
        self.why_no_generation = None if self.executor == "eager" else f"{self.executor} is given only the one batch"
        own = float_types_of(module)
        types = {dtype} if dtype else own or {torch.float32}
        self.stored_type = next((half for half in HALVES.values() if half in types), None)
        self.workarounds = Workarounds(sorted(types, key=lambda kind: (kind != torch.float32, str(kind))))
        self.widening = None  # Its code may name the types that its weights had.
        narrow = (*own.intersection(HALVES.values()), *[torch.float32] * (dtype == torch.float64))
        if dtype and narrow and not self.stored_type:
            self.widening = Widening(dtype, narrow)

    @property
    def arithmetic(self) -> str:
        halves = (name for name, half in HALVES.items() if self.precision == name or self.stored_type == half)
        return next(halves, self.precision)

    @property
    def weight_map(self) -> WeightMap:
        return self.pairing.tensors

    def adopt(self, weight_map: WeightMap) -> None:
        self.close()  # Replicas hold the pairing that they were started with.
        self.pairing = self.pairing.following(weight_map)

    def lacks(self, layers: Collection[str]) -> list[str]:
        return [name for name in layers if name.replace(WHOLE_MODEL, "") not in self.pairing.modules]

    def why_not(self, stage: str) -> str | None:
        return None

    def float_copy(self) -> Runtime | None:
        return self._another(torch.float32, self.without) if self.stored_type else None

    def eagerly(self) -> "EagerRuntime | None":
        settings = self.device, self.precision, self.algorithms, self.pairing, self.make_optimizer, self.dtype
        return EagerRuntime(self.module, *settings) if self.executor != "eager" and self.why_no_layers else None

    def of_a_part(self, module: nn.Module) -> "EagerRuntime":
        """Runs one of its blocks in the same way."""
        return type(self)(module, self.device, self.precision, self.algorithms, dtype=self.dtype)

    def without_library_kernels(self) -> Iterator[tuple[str, Runtime]]:
        if not accelerators.is_gpu(self.device):
            return
        is_fused = any(isinstance(layer, nn.TransformerEncoderLayer) for layer in self.module.modules())
        suspects = [*[flags.FUSED_ENCODER] * is_fused, flags.CUDNN]
        for count in range(1, len(suspects) + 1):
            for kernels in combinations(suspects, count):
                yield " and ".join(kernels), self._another(self.dtype, kernels)

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        """What an executor overrides. With no recorder, nothing is watched."""
        with self.intercepting(setup, recorder):
            return batch.feed(self.module)

    def run(self, setup: Setup) -> Observation:
        return self._adapting(setup, lambda: self._run(setup, (), None)).observation

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        return self._adapting(setup, lambda: self._run(replace(setup, optimizer=None), layers, Recorder()))

    def replay(
        self,
        setup: Setup,
        decisions: Sequence[list[Decision]],
        flip_limit: float,
        replicas: int = 1,
        ties: Ties | None = None,
    ) -> Observation:
        """Follow a candidate's decisions, with the batch shared out as it was among the candidate's replicas."""

        def follow(shard: Setup, made: list[Decision]) -> Watch:
            replayer = Replayer(made, flip_limit)
            replayer.ties, replayer.takes_samples = ties, bool(decisions)  # Only a watched run has any to compare.
            seen = self._run(replace(shard, optimizer=None), (), replayer).observation
            return Watch(replace(seen, flips=replayer.flips, open_ties=replayer.open_ties, decisions=[]))

        runs = []
        for at, shard in enumerate(setup.shards(replicas) if replicas > 1 else [setup]):
            runs.append(self._adapting(shard, partial(follow, shard, decisions[at] if decisions else [])).observation)
        return merged(runs)

    def generate(self, setup: Setup, source: Batch | None, work: Work, decided: Steps | None = None) -> Generated:
        def call(batch: Batch) -> Any:
            tensors = {name: held for name, held in batch.inputs.items() if isinstance(held, torch.Tensor)}
            inputs = batch.inputs | self.workarounds.placed(Batch(tensors, 0), self.device, False).inputs
            if decided is None:
                return self.forward(Batch(inputs, 0), setup, None)
            decided.append((recorder := Recorder()).made)
            return self.forward(Batch(inputs, 0), setup, recorder)

        with self._blamed([], None), self.prepared(setup, sparing=True), self.autocast():
            return work(ModuleDecoder(self.module, source, call))

    def size_bounds(self, setup: Setup) -> set[tuple[int, int]]:
        self._run_under(noting := NotingBounds(), setup)
        return noting.bounds

    def order_of_use(self, setup: Setup) -> list[str]:
        self._run_under(noting := NotingUses(tensors_of(self.module)), setup)
        return list(noting.used)

    def _run_under(self, mode: TorchFunctionMode, setup: Setup) -> None:
        with suppress(RunFailed), self._blamed([], None), self.prepared(setup, sparing=True), self.autocast():
            batch = self.workarounds.placed(setup.batch, self.device, self.channels_last)
            with self.intercepting(setup, None), mode:
                batch.feed(self.module)

    def takes(self, batch: Batch) -> bool:
        named = list(batch.inputs)[batch.positional :]
        return takes_any_keyword(self.module) or set(named) <= set(keyword_names(self.module))

    def probe(self, setup: Setup, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        outputs = {}
        with self.prepared(setup, sparing=True), torch.no_grad(), self.widening_on_demand():
            for name, given in inputs.items():
                # A layer that needs more than one tensor is judged on the batch alone.
                with suppress(BadInput), blaming(name):
                    layer = self.module.get_submodule(self.pairing.modules[name])
                    outputs[name] = kept(layer(placed(given, self.device, self.workarounds.input_types[0])))
        return outputs

    @contextmanager
    def repeating(self, setup: Setup) -> Iterator[Callable[[], object]]:
        self.workarounds.lenient = True
        if self.workarounds.alternatives(replace(setup, objective=None), self.device):
            self.run(setup)
        with self.prepared(setup), self._blamed([], None):
            batch = self.workarounds.placed(setup.batch, self.device, self.channels_last)
            optimizer = self.stepper.optimizer(setup)

            def work() -> None:
                with self.autocast():
                    result = self.forward(batch, setup, None)
                if setup.objective and optimizer and (loss := setup.objective(result, batch.labels)) is not None:
                    backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                accelerators.api_of(self.device).synchronize(self.device)

            yield work

    @contextmanager
    def prepared(self, setup: Setup, sparing: bool = False) -> Iterator[None]:
        """The module holds the setup's weights and is in its mode. All is undone afterwards.

        `sparing` leaves large weights where they are, for a caller that runs it under `intercepting`.
        """
        weights = self.weight_map.to_candidate(setup.weights)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(
                flags.arithmetic(self.device, self.precision, self.algorithms, self.workarounds.lenient)
            )
            stack.enter_context(flags.without(self.without))
            stack.enter_context(accelerators.seeded(self.device, setup.seed))
            wide = torch.promote_types(self.workarounds.input_types[0], torch.float32)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(wide)
            stack.enter_context(torch.set_grad_enabled(setup.objective is not None))
            in_place = sparing and self.executor == "eager" and self.device.type == "cpu" and not self.channels_last
            in_place &= not (setup.objective and setup.objective.custom)  # A user's loss may do anything to them.
            on_demand = in_place and self._may_widen_on_demand(setup) and not self.workarounds.copies_weights
            narrow = stack.enter_context(
                borrowed(self.module, weights, self.device, self.dtype, self.channels_last, in_place, on_demand)
            )
            stack.callback(setattr, self, "on_demand", None)
            self.on_demand = OnDemand(narrow, wide) if narrow else None
            self.set_mode(setup)
            if self.is_a_standard:
                with_plain_attention(self.module)
            if setup.objective and isinstance(setup.objective.custom, nn.Module):
                stack.enter_context(borrowed(setup.objective.custom, {}, self.device, wide))
            yield

    def set_mode(self, setup: Setup) -> None:
        if setup.objective:
            train_without_chance(self.module, setup.freeze_norm)
        else:
            train_with_chance(self.module) if setup.marks_dropout else self.module.eval()

    @contextmanager
    def intercepting(self, setup: Setup, recorder: Recorder | None) -> Iterator[None]:
        training = setup.objective is not None
        interceptor = Interceptor(training, recorder, self.widening)
        interceptor.draws = self._draws if setup.marks_dropout else None
        with ExitStack() as stack:
            if recorder:
                stack.enter_context(tracking_scope(self._hookable(), recorder))
            if recorder or self.workarounds.tamed or self.widening or setup.marks_dropout:
                stack.enter_context(interceptor)
            stack.enter_context(self.widening_on_demand())
            yield
        self.workarounds.tamed |= interceptor.met_chance and not setup.marks_dropout

    def widening_on_demand(self) -> AbstractContextManager[None]:
        return self.on_demand.active() if self.on_demand else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = HALVES.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def overflowed(self, gradients: Tensors) -> bool:
        return self.arithmetic == "fp16" and not all(map(metrics.is_finite, gradients.values()))

    def _may_widen_on_demand(self, setup: Setup) -> bool:
        """A candidate that trains needs weights of its own type, to update and to watch."""
        return self.dtype == torch.float64 or (self.dtype == torch.float32 and not setup.objective)

    def _another(self, dtype: torch.dtype | None, without: tuple[str, ...]) -> "EagerRuntime":
        settings = self.device, self.precision, self.algorithms, self.pairing, self.make_optimizer
        return type(self)(self.module, *settings, dtype, without)

    def _adapting(self, setup: Setup, attempt: Callable[[], Watch]) -> Watch:
        """Where no workaround helps, it raises the first failure that is no matter of determinism."""
        first, failures = self.workarounds, []
        on_demand = self._may_widen_on_demand(setup) and any(map(is_large, self.module.parameters()))
        for self.workarounds in (first, *first.alternatives(setup, self.device, on_demand)):  # noqa: B020
            try:
                seen = attempt()
            except RunFailed as failure:
                failures.append((self.workarounds.lenient and self.workarounds.copies_weights >= on_demand, failure))
                continue
            finite = all(map(metrics.is_finite, seen.observation.loss.values()))
            while finite and self.overflowed(seen.observation.gradients) and self.workarounds.lower_loss_scale():
                seen = attempt()
            return seen
        self.workarounds = first
        failed = next(failure for lenient, failure in failures if lenient)
        if self.executor == "eager" and not self.why_no_layers:
            how = self.device, self.precision, self.make_optimizer
            failed.runs_without_zoo = partial(stock.runs, self.module, setup, *how)
        raise failed

    def _run(self, setup: Setup, layers: Collection[str], recorder: Recorder | None) -> Watch:
        count = sum(held.numel() for held in setup.weights.values())
        if count >= HEAVY:
            return_free_memory()
        capture = Capture(
            recorder or Recorder(), self.weight_map, tensors_of(self.module), budget_for(setup.stage, count)
        )
        watched = {
            name: (self.pairing.modules[name], layer) for name, layer in self._hookable().items() if name in layers
        }
        with self._blamed(capture.calls, recorder), self.prepared(setup, sparing=True):
            self._draws, start = [], self.stepper.starting_values(setup)
            if setup.earlier:
                self._call_before(setup, setup.earlier, recorder)
            leaves = self.workarounds.placed(setup.batch, self.device, self.channels_last)
            sources = {f"input:{name}": leaves.tensors[name] for name in self.workarounds.differentiable(leaves)}
            for leaf in sources.values():
                leaf.requires_grad_(setup.objective is not None)
            batch = replace(leaves, inputs=tree_map_only(torch.Tensor, torch.clone, leaves.inputs))
            with (
                capture.watching(watched),
                noting_padding(self.module.modules() if layers else ()) as positions,
                self.autocast(),
                self._showing_progress(setup, recorder),
            ):
                result = self.forward(batch, setup, recorder)
            others = OtherValues("" if isinstance(result, Mapping) else "output", result)
            seen = Observation(all_kept(named_outputs(result)), all_kept(others.found), others.opaque)
            seen = replace(
                seen, decisions=[recorder.made] if recorder else [], kept=next(iter(positions), None), draws=self._draws
            )
            seen = replace(seen, samples=recorder.samples if recorder else {})
            if setup.earlier and not setup.objective:
                given = zip(leaves.tensors.items(), batch.tensors.values(), strict=False)
                changed = [name for (name, before), after in given if not metrics.same_bits(kept(before), kept(after))]
                seen = replace(seen, buffers=self._buffers(start), changed_inputs=changed)
            if setup.objective:
                with Gathering(self.device) if setup.objective.custom else nullcontext():
                    loss = setup.objective(result, batch.labels, setup.batch.kept)
                del result
                scale = self.workarounds.loss_scale if self.arithmetic == "fp16" else 1.0
                gradients = self.stepper.gradients(setup, loss, scale, capture, sources)
                if recorder:
                    self.stepper.watched = WeakValueDictionary(gradients)
                seen = replace(seen, loss={} if loss is None else {"loss": kept(loss)}, buffers=self._buffers(start))
                seen = replace(seen, gradients=self.weight_map.to_reference(gradients))
                seen = self.stepper.updated(seen, setup, self.weight_map)
        return Watch(seen, capture.calls, channels_last=capture.channels_last)

    def _call_before(self, setup: Setup, earlier: Batch, recorder: Recorder | None) -> None:
        """All that it leaves behind stays, but for its gradients."""
        batch = self.workarounds.placed(earlier, self.device, self.channels_last)
        with self.autocast():
            result = self.forward(batch, setup, recorder and Recorder())
        with Gathering(self.device) if setup.objective and setup.objective.custom else nullcontext():
            loss = setup.objective(result, batch.labels, earlier.kept) if setup.objective else None
        if loss is not None and loss.requires_grad:
            backward(loss)
            self.module.zero_grad()

    def _buffers(self, start: Tensors) -> Tensors:
        """With the parameters that the forward pass has set."""
        found = all_kept(dict(self.module.named_buffers())) | self.stepper.changed_since(start)
        return self.weight_map.to_reference(found)

    def _showing_progress(self, setup: Setup, recorder: Recorder | None) -> AbstractContextManager[None]:
        """A hook can switch a fused path off, so a plain run gets none unless its weights are widened on demand."""
        if not (recorder or self.on_demand) or self.executor != "eager":
            return nullcontext()
        how = "the reference" if self.dtype == torch.float64 else "watching" if recorder else "running"
        return by_layer(f"{setup.stage}: {how}", self._hookable().values())

    def _hookable(self) -> dict[str, nn.Module]:
        """By the reference's names. TorchScript modules take no hooks."""
        own = {
            name: layer for name, layer in self.module.named_modules() if not isinstance(layer, torch.jit.ScriptModule)
        }
        return {name: own[own_name] for name, own_name in self.pairing.modules.items() if own_name in own}

    @contextmanager
    def _blamed(self, calls: list[Call], recorder: Recorder | None) -> Iterator[None]:
        where = "the GPU" if accelerators.is_gpu(self.device) else "the CPU"
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.filterwarnings("always", ".*(does not have a deterministic|non-?deterministic)")
                yield
        except ZooError:
            raise
        except Exception as error:
            if unavailable := of_the_machine(error):
                raise type(unavailable)(f"on {where}: {unavailable}") from error
            scope = recorder.scope if recorder else ""
            how = "in float64" if self.dtype == torch.float64 else f"under {self.executor} on {where}"
            raise RunFailed(f"fails {how}{f', in {scope}' if scope else ''}: {brief(error)}", calls, scope) from error
        for warning in caught:
            self.note(f"no deterministic kernel: {str(warning.message).split(' does not')[0][:100]}")


class ChannelsLastRuntime(EagerRuntime):
    executor = "channels-last"
    channels_last = True

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        if all(held.ndim != 4 for held in (*batch.tensors.values(), *setup.weights.values())):
            self.note("no input or weight has four dimensions, so channels-last is the same as eager here")
        return super().forward(batch, setup, recorder)
