"""A graph as the reference."""

from collections.abc import Collection, Iterable
from functools import cached_property

from zoo.models.onnx.graph import reads
from zoo.validate.backends.onnx.initializers import weights_of
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.reference import folding
from zoo.validate.backends.onnx.reference.exact import ExactRuntime
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.core.origins import Survey
from zoo.validate.core.reference import Following, Reference
from zoo.validate.core.runtime import Observation, Runtime, Setup
from zoo.validate.policy import limits


class _Original(Runtime):
    """On the CPU, in float32. With other weights it is the float64 graph, which needs no new session."""

    def __init__(self, exact: ExactRuntime) -> None:
        super().__init__()
        self._exact = exact

    @cached_property
    def _plain(self) -> OnnxRuntime:
        own = self._exact.plain
        plain = own if own.provider.is_cpu else OnnxRuntime(own.path, Provider(), own.changed)
        return (own.stored_type and plain.float_copy()) or plain

    def run(self, setup: Setup) -> Observation:
        if self._exact.changed_in(setup.weights):
            return self._exact.run(setup)
        return OnnxRuntime.run(self._plain, setup)


class GraphReference(Reference):
    exact: ExactRuntime

    def __init__(self, exact: ExactRuntime) -> None:
        super().__init__(exact, _Original(exact), exact.weights)
        self.float_types = {"float32"}  # A float16 graph is held to the floors against its own float32 copy.
        if exact.plain.arithmetic == "int8":
            stored = weights_of(exact.plain.path, lambda _: {}).weights
            self.packed = {one.name: one.values for one in stored if one.encoding.quantized}
            self.saved = [*self.packed, *(one.name for one in stored if one.name in self.weights)]
            self.aliases = {name: name for name in self.saved}

    def counterparts(self, names: Iterable[str]) -> dict[str, str]:
        """Exporters number their tensors, so an equal name counts only beside near values."""
        return {}

    def owner_of(self, weight: str) -> str:
        """The first node that meets it, or what is computed from it alone, with a value that varies."""
        graph = self.exact.graph
        constant, own = set(graph.constants), {one for one in graph.constants if str(one.name).startswith(weight)}
        own = {one for one in own if one.name == weight} or own
        for node in graph.model.graph.all_nodes():
            if constant.issuperset(reads(node)):
                constant.update(node.outputs)
                own.update(node.outputs if own.intersection(node.inputs) else ())
            elif own.intersection(node.inputs):
                return graph.label(node)
        return ""

    def replay(self, setup: Setup, following: Following) -> Observation:
        return self._for(following).following(setup, following.inner, _reach(following))

    def baseline(self, setup: Setup, following: Following, like: Runtime) -> Observation | None:
        return self._for(following).rounded(setup, following.inner, _reach(following), like.arithmetic)

    def survey(self, setup: Setup) -> Survey:
        return folding.survey(self.exact, setup, self.saved)

    def influence(self, setup: Setup, names: Collection[str], outputs: Collection[str]) -> dict:
        return folding.influence(self.exact, setup, names, outputs)

    def _for(self, following: Following) -> ExactRuntime:
        return self.exact if following.arithmetic == "int8" else self.exact.unrounded


def _reach(following: Following) -> float:
    return limits.of("inner values", following.arithmetic).most
