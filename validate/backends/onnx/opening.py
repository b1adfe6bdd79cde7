"""Makes a subject of one graph, or of an encoder's and a decoder's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zoo.errors import BadInput
from zoo.flags import given
from zoo.models import sources
from zoo.models.onnx.graph import read_graph, read_outline
from zoo.models.onnx.model import GraphModel
from zoo.options import ONNX_EXECUTOR
from zoo.validate.backends.onnx import noise
from zoo.validate.backends.onnx.cached import CachedRuntime, takes_a_cache
from zoo.validate.backends.onnx.initializers import weights_of
from zoo.validate.backends.onnx.nodes.runtime import GraphRuntime
from zoo.validate.backends.onnx.parts import parts_of
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.backends.onnx.reference.standard import GraphReference
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.core.findings import Gap, Note
from zoo.validate.core.runtime import Runtime
from zoo.validate.core.subject import Request, Subject

_OF_A_MODULE = ("checkpoint", "model_args", "random_weights")


def as_a_model(path: Path, request: Request) -> Subject:
    if found := given(request.building, *_OF_A_MODULE):
        raise BadInput(f"an ONNX graph has its own weights and layers, so {found[0]} does not apply.")
    runtime = _with_nodes(path, _provider_of(request))
    reference = GraphReference(runtime.exact)
    return Subject(runtime, reference.weights, reference=reference, model=GraphModel.of(runtime.exact.graph))


def of_path(reference: Subject, path: Path, request: Request) -> Subject:
    provider = _provider_of(request)
    if isinstance(reference.standard, GraphReference):
        own = _with_nodes(sources.local_path(path), provider)
        return _with_weights(Subject(own, stored=(), reference=GraphReference(own.exact)), [own], reference)
    is_in_parts = getattr(getattr(reference.model.module, "config", None), "is_encoder_decoder", False)
    paths, others = parts_of(path) if is_in_parts else ([], [])
    first, *more = graphs = [OnnxRuntime(one, provider) for one in paths or [sources.local_path(path)]]
    runtime: Runtime = CachedRuntime(more, first) if more else CachedRuntime([first]) if takes_a_cache(first) else first
    which = [Note(f"the candidate is {' and '.join(part.name for part in paths)}")] * bool(more)
    return _with_weights(Subject(runtime, stored=()), graphs, reference).with_findings(
        *which, Gap.of("other graphs", others, "name one of them as the candidate to judge it")
    )


def _provider_of(request: Request) -> Provider:
    if request.executor not in ("eager", ONNX_EXECUTOR) or request.key or request.map_file:
        raise BadInput("an ONNX file runs in ONNX Runtime as it is: leave --executor, --key and --map out.")
    return Provider.of(request)


def _with_nodes(path: Path, provider: Provider) -> GraphRuntime:
    if not (drawing := [node.name or node.op_type for node in noise.random_nodes(read_outline(path))]):
        return GraphRuntime(path, provider)
    provider.session(None, path)  # The file itself has to load.
    runtime = GraphRuntime(path, provider, noise.with_shared_noise(read_graph(path)))
    why = "no two generators draw the same, so both sides read one table of noise"
    runtime.gap(Gap.of("random numbers", drawing, why, applies=False))
    return runtime


def _with_weights(subject: Subject, graphs: Sequence[OnnxRuntime], reference: Subject) -> Subject:
    for graph in graphs:
        found, file = weights_of(graph.path, reference.standard.counterparts), f"{graph.path.name}: " * bool(graphs[1:])
        named = (
            replace(one, name=file + one.name, bias_of=one.bias_of and file + one.bias_of) for one in found.weights
        )
        declared = subject.declares_compensation or found.declares_compensation
        subject = replace(subject, stored=(*(subject.stored or ()), *named), declares_compensation=declared)
        subject = replace(subject, made_from={**subject.made_from, **found.made_from})
        subject = subject.with_findings(found.gap)
    return subject
