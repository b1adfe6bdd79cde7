"""Makes a subject of one graph, or of an encoder's and a decoder's."""

from dataclasses import replace
from pathlib import Path

from zoo.errors import BadInput
from zoo.models import sources
from zoo.options import ONNX_EXECUTOR
from zoo.validate.backends.onnx.cached import CachedRuntime, takes_a_cache
from zoo.validate.backends.onnx.initializers import weights_of
from zoo.validate.backends.onnx.parts import parts_of
from zoo.validate.backends.onnx.session import OnnxRuntime
from zoo.validate.core.findings import Gap, Note
from zoo.validate.core.runtime import Runtime
from zoo.validate.core.subject import Request, Subject
from zoo.validate.devices import accelerators


def of_path(reference: Subject, path: Path, request: Request) -> Subject:
    if request.executor not in ("eager", ONNX_EXECUTOR) or request.key or request.map_file:
        raise BadInput("an ONNX file runs in ONNX Runtime as it is: leave --executor, --key and --map out.")
    is_in_parts = getattr(getattr(reference.model.module, "config", None), "is_encoder_decoder", False)
    paths, others = parts_of(path) if is_in_parts else ([], [])
    first, *more = graphs = [session_of(one, request) for one in paths or [sources.local_path(path)]]
    runtime: Runtime = CachedRuntime(more, first) if more else CachedRuntime([first]) if takes_a_cache(first) else first
    subject = Subject(runtime, stored=())
    for graph in graphs:
        found, file = weights_of(graph.path, reference.standard.counterparts), f"{graph.path.name}: " * bool(more)
        named = (
            replace(one, name=file + one.name, bias_of=one.bias_of and file + one.bias_of) for one in found.weights
        )
        declared = subject.declares_compensation or found.declares_compensation
        subject = replace(subject, stored=(*(subject.stored or ()), *named), declares_compensation=declared)
        subject = subject.with_findings(found.gap)
    which = [Note(f"the candidate is {' and '.join(part.name for part in paths)}")] * bool(more)
    return subject.with_findings(
        *which, Gap.of("other graphs", others, "name one of them as the candidate to judge it")
    )


def session_of(path: Path, request: Request) -> OnnxRuntime:
    return OnnxRuntime(path, accelerators.resolve(request.device), request.precision, request.algorithms)
