"""A graph in ONNX Runtime whose standard is a graph too, so that its nodes can be judged."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from onnx_ir import Value

from zoo.checkpoints.checkpoint import listing
from zoo.errors import ZooError, blaming
from zoo.models.batch import Batch
from zoo.models.onnx.excerpts import excerpt
from zoo.models.onnx.graph import bodies_of, leading_to
from zoo.validate.backends.onnx.nodes.differing import Difference, Sketching, first_difference
from zoo.validate.backends.onnx.nodes.lockstep import Lockstep
from zoo.validate.backends.onnx.nodes.part import Failure, Part
from zoo.validate.backends.onnx.nodes.shrinking import Shrinking
from zoo.validate.backends.onnx.reference.exact import ExactRuntime
from zoo.validate.backends.onnx.session import Feed, OnnxRuntime, in_piece, observed, running
from zoo.validate.backends.onnx.unrounding import original_label
from zoo.validate.core import metrics
from zoo.validate.core.findings import Gap
from zoo.validate.core.runtime import Nodes, Observation, Runtime, Setup, Watch
from zoo.validate.policy import limits

_NOT_ALONE = "the runtime can't run them by themselves, so they are judged only in the whole"
_CLOSER = 20


class GraphRuntime(OnnxRuntime):
    """Once a watched run has found anchors, every run returns those values too."""

    judges_its_nodes = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.why_no_layers = "the graph's own nodes are judged" if self.is_unrounded else None
        self.anchors: dict[Value, None] = {}
        self.failures: dict[str, Callable[[], Failure]] = {}  # by the culprit's name
        self._overflowing: list[Any] | None = None  # nodes, in the last watched run

    @cached_property
    def exact(self) -> ExactRuntime:
        return ExactRuntime(self)

    def run(self, setup: Setup) -> Observation:
        if not self.anchors or self._fed is not None:
            return super().run(setup)
        names, pieces, inner = [item.name for item in self.session.get_outputs()], [], dict[str, Any]()
        feeds = self.feeds(setup.batch)
        with self.running(setup.batch, feeds[0]):
            for at, feed in enumerate(feeds):
                found = dict(
                    zip((one.name for one in self._showing.get_outputs()), self._showing.run(None, feed), strict=True)
                )
                pieces.append({name: found[name] for name in names})
                inner |= {in_piece(str(value.name), at): found[value.name] for value in self.anchors}
        return observed(pieces, inner)

    @cached_property
    def _showing(self) -> Any:
        graph = self.exact.graph
        outputs = list(dict.fromkeys((*graph.outputs, *self.anchors)))
        return self.provider.in_its_types(excerpt(graph, graph.nodes, outputs, dict.fromkeys(graph.inputs)), self.path)

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch | None:
        if self.is_unrounded:
            return None
        plain, feeds, graph = super().run(setup), self.feeds(setup.batch), self.exact.graph
        steps = Lockstep(self.exact.evaluator({}), self.precision, bool(self.stored_type))
        with running(f"fails in {self.path.name}, a node at a time"):
            exact = observed([dict(zip((str(one.name) for one in graph.outputs), steps.run(feeds[0]), strict=True))])
        # NaN or infinity is no rounding, so the graph in float64 alone has to give it too.
        amplified = steps.amplified if all(map(metrics.is_finite, plain.outputs.values())) else {}
        if new := [
            one for one in (*steps.decided, *amplified) if one not in self.anchors and one.name in graph.by_name
        ]:
            self.anchors |= dict.fromkeys(new)
            vars(self).pop("_showing", None)
        if len(feeds) == 1 and not (steps.decided or steps.amplified):
            self.exact.known = setup.batch, exact
        if amplified and not any(note.startswith("the graph amplifies") for note in self.notes):
            places = listing(list(dict.fromkeys(map(graph.label, amplified.values()))))
            self.note(
                f"the graph amplifies rounding at {places}. There the float64 run goes on from the runtime's values"
            )
        self.failures |= {label: partial(Failure, *failure) for label, failure in steps.failures.items()}
        self.exact.note_lacking(steps.evaluator)
        for gap in self._gaps(steps) if self._overflowing is None else ():  # A probe's batch adds none.
            self.gap(gap)
        self._overflowing = steps.overflowing
        nodes = Nodes(steps.arithmetics, plain, bool(amplified))
        return Watch(Observation({}), judged=list(steps.results.values()), nodes=nodes)

    def _gaps(self, steps: Lockstep) -> Iterator[Gap]:
        graph, ran = steps.graph, {*steps.results, *steps.not_alone, *steps.evaluator.lacking}
        idle = (node for node in graph.model.graph.all_nodes() if node not in ran and not bodies_of(node))
        yield Gap.of("nodes", map(graph.label, steps.not_alone), _NOT_ALONE)
        yield Gap.of("nodes", map(graph.label, idle), "they are in a branch that this batch does not take")

    def first_differing_layer(
        self, reference: Runtime, setup: Setup, limit: float, fed: Batch | None = None
    ) -> str | None:
        """The runtime may be wrong about its own graph, or else the graph is another than the reference."""
        feed = self.feeds(setup.batch)[0]
        if name := self._against_itself(feed, limit):
            return name
        if not isinstance(reference, ExactRuntime) or reference is self.exact:
            return None
        reference = reference if self.arithmetic == "int8" else reference.unrounded
        ours: Any = reference.evaluator(setup.weights, Sketching)
        theirs: Any = self.exact.evaluator({}, Sketching)
        with suppress(ZooError), blaming("a graph may run only when it is optimized"):
            its_feed = reference.plain.feeds(setup.batch)[0]
            # Where nothing is rounded, two float64 runs agree far better than the limit, and a faint fault may fade.
            near = limit / _CLOSER if limit <= limits.of("nodes").least else limit
            if found := first_difference(theirs.run(feed), ours.run(its_feed), near):
                name = original_label(self.exact.graph.label(found.nodes[-1 if self.is_unrounded else 0]))
                self.failures[name] = partial(self._against_the_reference, found, feed, ours, its_feed, limit)
        return name

    def _against_itself(self, feed: Feed, limit: float) -> str | None:
        graph, shrinking = (
            self.exact.graph,
            Shrinking(self.exact.evaluator({}), self.provider, feed, self.anchors, limit),
        )
        if (failure := shrinking.smallest()) is None:
            return None
        name = shrinking.name(failure)
        self.failures[name] = lambda: failure
        if any(node in (self._overflowing or ()) for node in failure.part.nodes):
            self.note(f"{graph.label(failure.part.nodes[-1])} makes a result that its type can't hold")
        return name

    def _against_the_reference(
        self, found: Difference, feed: Feed, ours: Sketching, its_feed: Feed, limit: float
    ) -> Failure:
        """A value inside a branch or a loop is shown by what the whole node gives."""
        graph, result, wanted = self.exact.graph, found.result, found.counterpart
        if result.name not in graph.by_name or wanted is None or wanted.name not in ours.graph.by_name:
            result, wanted, nodes = graph.outputs[0], ours.graph.outputs[0], graph.nodes
        else:
            nodes = graph.nodes[graph.nodes.index(found.nodes[0]) :]
        given = ours.scope({value: its_feed[str(value.name)] for value in ours.graph.inputs})
        (expected,) = ours.walk(leading_to([wanted], ours.graph.nodes), [wanted], given)
        return Failure(Part.of(graph, leading_to([result], nodes), feed, self.provider), result, expected, limit)
