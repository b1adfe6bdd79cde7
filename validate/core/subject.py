"""Either side of a validation. A name, a module, a file of weights, a graph and a saved run all become this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from zoo.models.build import Model
from zoo.options import ModelOptions
from zoo.validate.core.findings import Finding
from zoo.validate.core.forms import Form
from zoo.validate.core.objective import Objective
from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Runtime, Tensors
from zoo.validate.core.stored import Weight


@dataclass(frozen=True)
class Source:
    given: Any  # a module, a model's name, a path or a URL
    path: Path | None = None  # on this machine, if it is a file or a folder
    format: str | None = None  # of that file


@dataclass(frozen=True)
class Request:
    """How a subject is to be read and run."""

    device: str = "cpu"
    precision: str = "fp32"
    executor: str = "eager"
    algorithms: str = "reproducible"
    make_optimizer: Callable[..., Any] | None = None
    building: ModelOptions = field(default_factory=ModelOptions)  # for a model's name
    key: str | None = None  # for a file of weights
    map_file: str | None = None
    needs_torch: str | None = None  # an option that only torch can obey
    provider: str | None = None  # of ONNX Runtime
    allowed: Sequence[str] = ()  # by name: what may go without being run


@dataclass(frozen=True)
class Meaning:
    """What a candidate's weights mean, in the reference's terms."""

    decoded: Tensors = field(default_factory=dict)  # the reference's tensors that it holds rounded
    rounding_error: float = 0.0  # of its outputs, where a quantizer's corrections leave `decoded` only near
    nudges: tuple[Tensors, ...] = ()  # its rounded tensors that can't be decoded, each time moved by half a step
    why_no_layers: str | None = None
    held: Tensors = field(default_factory=dict)  # where there is a base: each that differs from it, as it holds that


@dataclass(frozen=True)
class Subject:
    runtime: Runtime
    weights: Tensors = field(default_factory=dict)  # what the runtime is handed, under the reference's names
    stored: tuple[Weight, ...] | None = None  # None for the model itself, which is not compared with itself
    label: str | None = None
    reference: Reference | None = None  # where it can be the standard
    model: Model = field(default_factory=lambda: Model.of_module(nn.Module()))  # from which its task is read
    forms: Mapping[str, Form] | None = None  # of its stored tensors, where its backend has paired them
    task: str | None = None  # where it has only a part of the model
    is_port: bool = False  # It is other code than the model's.
    has_own_names: bool = False  # Its weights and results go by them, until its tensors are paired.
    extra_state: Mapping[str, Any] | None = None
    declares_compensation: bool = False  # Its file says that the quantizer did not round to the nearest.
    searches_scales: bool = False  # Its format's quantizers all do, at the cost of single values.
    made_from: Mapping[str, Any] = field(default_factory=dict)  # sketches of the weights, from its file's note
    meaning: Meaning | None = None  # where it is known without comparing the weights
    objective: type[Objective] = Objective
    checks: tuple[Callable[[], Iterable[Finding]], ...] = ()  # its backend's own, as of a config or a tokenizer

    @property
    def standard(self) -> Reference:
        assert self.reference, "only a subject that runs in float64 can be the reference"
        return self.reference

    @cached_property
    def float_copy(self) -> Runtime | None:
        """A graph that is judged against itself needs none, as only its runtime is in question."""
        return None if self.stored is None and self.runtime.judges_its_nodes else self.runtime.float_copy()

    def checked_by(self, *checks: Callable[[], Iterable[Finding]]) -> "Subject":
        return replace(self, checks=(*self.checks, *checks))

    def with_findings(self, *found: Finding) -> "Subject":
        return self.checked_by(lambda: found)

    def close(self) -> None:
        for runtime in filter(None, (self.runtime, vars(self).pop("float_copy", None))):
            runtime.close()
