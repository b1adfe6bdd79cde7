"""The executors that turn the module into a graph: torch.export, and torch.compile with Inductor."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch._inductor.exc import InvalidCxxCompiler

from zoo.errors import BadInput, Unavailable, blaming, brief
from zoo.models.batch import Batch
from zoo.validate.backends.module.chance import DROPOUTS, without_dropout
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.interception import Interceptor
from zoo.validate.backends.module.state import tensors_of
from zoo.validate.core import decisions
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Setup, Watch


class _GraphRuntime(EagerRuntime):
    takes_other_shapes = takes_any_batch_size = sees_layouts = shows_dropout = False  # Each would be another graph.
    shows_operators, makes_graphs = False, True

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        """In inference a graph has nothing to show, and may still draw noise."""
        self.workarounds.tamed = True
        return super().watch(setup) if setup.objective else None


class ExportRuntime(_GraphRuntime):
    executor = "export"
    why_no_layers = "an exported graph has no layers"
    is_baseline = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._programs: dict[tuple[str, str], Callable[..., Any]] = {}

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        key = setup.stage, batch.shape
        if key not in self._programs:
            with blaming("torch.export can't export the model"), _quiet_torch():
                program = torch.export.export(self.module, *batch.arguments).module()
            # Results are read from the module's tensors, so the graph must work on those very ones.
            own = {id(tensor) for tensor in tensors_of(self.module).values()}
            if any(id(parameter) not in own for parameter in program.parameters()):
                raise BadInput("torch.export made its own copies of the parameters, so its training can't be judged")
            self._programs[key] = program
        training = setup.objective is not None
        with Interceptor(training, recorder) if self.workarounds.tamed else nullcontext():
            return batch.feed(self._programs[key])


class CompileRuntime(_GraphRuntime):
    """A training step is compiled twice: as it is, and with its decisions as outputs, for the reference to replay."""

    executor = "compile"
    why_no_layers = "a compiled graph has no layers"
    is_baseline = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._recorder: Recorder | None = None
        self._graphs_run, self._without_chance = 0, False
        self._plain, self._watched = (
            torch.compile(self.module, backend=backend, dynamic=False) for backend in (self._compile, self._expose)
        )

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        self._recorder, self._graphs_run = recorder, 0
        self._without_chance = self.workarounds.tamed and setup.objective is not None
        breaks = torch._dynamo.utils.counters["graph_break"].total()
        try:
            # Past its limit of recompilations, or on an error, torch.compile would run eagerly.
            with torch._dynamo.config.patch(recompile_limit=256, suppress_errors=False), _quiet_torch():
                result = batch.feed(self._watched if recorder else self._plain)
        except torch._dynamo.exc.TorchDynamoException as error:
            if isinstance(getattr(error, "inner_exception", None), InvalidCxxCompiler):
                raise Unavailable(f"Inductor needs a C++ compiler: {brief(error)}") from error
            raise
        if not self._graphs_run:
            raise BadInput("torch.compile compiled no part of the model, and ran all of it eagerly")
        if self._graphs_run > 1 or torch._dynamo.utils.counters["graph_break"].total() > breaks:
            self.note("the model has graph breaks: the code at them ran eagerly, between compiled graphs")
        return result

    def _expose(self, graph: fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
        _switch_dropout_off(graph)
        return self._compile(graph, examples, _expose_decisions(graph))

    def _compile(
        self, graph: fx.GraphModule, examples: list[torch.Tensor], kinds: Sequence[str] = ()
    ) -> Callable[..., Any]:
        from torch._inductor.compile_fx import compile_fx

        if self._without_chance:
            _switch_dropout_off(graph)
        compiled: Any = compile_fx(graph, examples)

        def run(*inputs: Any) -> Any:
            results = compiled(*inputs)
            self._graphs_run += 1
            count = len(results) - len(kinds)
            for kind, choices in zip(kinds, results[count:], strict=True):
                if self._recorder:
                    self._recorder.add(kind, choices)
            return results[:count]

        return run


def _float_operations(graph: fx.Graph) -> Iterator[tuple[fx.Node, str, fx.Node]]:
    """Each with its operator's name and its first operand."""
    for node in list(graph.nodes):
        if node.op in ("call_function", "call_method") and node.args and isinstance(node.args[0], fx.Node):
            example = node.args[0].meta.get("example_value")
            if isinstance(example, torch.Tensor) and example.is_floating_point():
                yield node, decisions.operator_name(node.target), node.args[0]


def _switch_dropout_off(module: fx.GraphModule) -> None:
    for node, name, values in _float_operations(module.graph):
        if name in DROPOUTS:
            node.replace_all_uses_with(values)
            module.graph.erase_node(node)
        elif name == "scaled_dot_product_attention":
            node.args, node.kwargs = without_dropout(name, node.args, node.kwargs)
    module.recompile()


def _expose_decisions(module: fx.GraphModule) -> list[str]:
    """Append each decision to the graph's outputs. Returns their kinds."""
    graph, exposed = module.graph, []
    for node, name, values in _float_operations(graph):
        with graph.inserting_before(node):
            for kink in decisions.kinks(name, node.args, node.kwargs):
                exposed.append((f"kink {kink:g}", graph.call_function(decisions.sides, (values, kink))))
            if name in decisions.POOLS:
                exposed.append((name, graph.call_function(decisions.winners, (name, *node.args), dict(node.kwargs))))
    output = graph.output_node()
    output.args = ((*output.args[0], *(node for _, node in exposed)),)  # type: ignore[misc]
    module.recompile()
    return [kind for kind, _ in exposed]


@contextmanager
def _quiet_torch() -> Iterator[None]:
    """A failure is reported once and briefly, without the tracer's pages of log."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(level)
