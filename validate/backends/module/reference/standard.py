"""All that a module can show as the reference."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from zoo.models import qint8
from zoo.progress import progress
from zoo.validate.backends.module import state
from zoo.validate.backends.module.capture import Call
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.reference import survey
from zoo.validate.backends.module.reference.baselines import baselines
from zoo.validate.backends.module.reference.disturbing import DRAWS, Disturbing
from zoo.validate.backends.module.reference.faint_input import faint_input_errors
from zoo.validate.backends.module.reference.in_order import SummingInOrder
from zoo.validate.backends.module.reference.sums import noting_sums
from zoo.validate.backends.module.reference.twins import Twins, blocks_of, layers_of
from zoo.validate.core.origins import Survey
from zoo.validate.core.reference import Following, Layers, Reference, Search, WrongOperator
from zoo.validate.core.runtime import Observation, RunFailed, Runtime, Setup, Tensors
from zoo.validate.core.stored import decoded, is_weight


class ModuleReference(Reference):
    exact: EagerRuntime
    original: EagerRuntime

    def __init__(self, module: nn.Module) -> None:
        weights = state.starting_weights(module)
        super().__init__(EagerRuntime(module, dtype=torch.float64), EagerRuntime(module, dtype=torch.float32), weights)
        self.module, self.exact.workarounds.lenient = module, True
        self.exact.is_a_standard = self.original.is_a_standard = True
        self.is_library_code = state.is_library_code(module)
        self.packed = {name: decoded(name, held).values for name, held in qint8.packed_weights(module).items()}
        self.why_not_exact = "the model itself is quantized, so it has no float64 form" if self.packed else None
        made = {f"{name}.{key}".lstrip(".") for name, part in module.named_modules() for key in _unsaved(part)}
        self.saved = [
            n for n, held in (weights | self.packed).items() if is_weight(n) and n not in made and held.numel()
        ]
        first = {id(tensor): name for name, tensor in state.tensors_of(module).items()}
        every = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
        self.aliases = {name: first[id(tensor)] for name, tensor in every} | {name: name for name in self.packed}
        self.float_types = {str(kind).removeprefix("torch.") for kind in state.float_types_of(module)}
        self.extra_state = state.extra_state_of(module)
        self.layers = {name: set(map(id, module.get_submodule(name).parameters())) for name in layers_of(module)}
        self.blocks = blocks_of(module)

    def replay(self, setup: Setup, following: Following) -> Observation:
        return self.exact.replay(setup, *following[:4])

    def baseline(self, setup: Setup, following: Following, like: Runtime) -> Observation | None:
        for runtime in baselines(self.module, like, following.channels_last):
            with suppress(RunFailed):
                return runtime.replay(setup, *following[:4])
        return None

    def in_order(self, setup: Setup, following: Following) -> Observation | None:
        with sdpa_kernel(SDPBackend.MATH), SummingInOrder() as summing:
            rough = self.replay(setup, following)
        return rough if summing.met_one else None

    def disturbed(self, setup: Setup, following: Following) -> Iterator[Observation]:
        for draw in range(DRAWS):
            with suppress(RunFailed):
                with Disturbing("fp32", draw):
                    run = self.replay(setup, following)
                yield run

    def rounding_of_sums(self, setup: Setup, following: Following, names: Iterable[str]) -> Tensors:
        with noting_sums(self.module, names, following.channels_last) as found:
            self.replay(setup, following)
        return found

    def beside(self, setup: Setup, candidate: Runtime, algorithms: str) -> Observation:
        eager = EagerRuntime(self.module, candidate.device, candidate.precision, algorithms)
        eager.watch(setup)  # It finds the model's dropout.
        return eager.replay(setup, [], 0.0, candidate.replicas) if candidate.replicas > 1 else eager.run(setup)

    def judge_calls(self, calls: list[Call], setup: Setup, arithmetic: str, with_buffers: bool = True) -> Layers:
        """Each call's copies are dropped as soon as it is judged."""
        if not calls:
            return Layers()
        results = []
        with (
            self.exact.prepared(setup, sparing=True),
            progress(f"{setup.stage}: judging layers", len(calls)) as advance,
        ):
            twins = Twins(self.exact, setup.stage, arithmetic, setup.batch.kept)
            while calls:
                advance(1)
                results += twins.judge(calls.pop(0), with_buffers)
        return Layers(results, twins.decided, twins.unjudged)

    def on_faint_inputs(self, calls: list[Call], setup: Setup, port: Runtime, its_setup: Setup) -> dict[str, float]:
        return faint_input_errors(self.exact, port, calls, setup, its_setup)

    def first_wrong_operator(
        self, candidate: Runtime, its_setup: Setup, setup: Setup, following: Following, search: Search
    ) -> WrongOperator | None:
        from zoo.validate.backends.module.operators.locating import first_wrong_operator

        if not (isinstance(candidate, EagerRuntime) and candidate.shows_operators):
            return None
        return first_wrong_operator(self.module, partial(self.replay, setup, following), candidate, its_setup, search)

    def first_failing_block(
        self, candidate: Runtime, its_setup: Setup, setup: Setup, limit: float, is_backward: bool
    ) -> str | None:
        from zoo.validate.backends.module.parts.bisecting import first_failing

        if not (isinstance(candidate, EagerRuntime) and candidate.makes_graphs):
            return None
        return first_failing(candidate, its_setup, limit, is_backward)

    def survey(self, setup: Setup) -> Survey:
        return survey.survey(self.module, setup)

    def influence(self, setup: Setup, names: Collection[str], outputs: Collection[str]) -> Tensors:
        return survey.influence(self.module, setup, names, outputs)


def _unsaved(module: nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())
