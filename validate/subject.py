"""One side of a validation. A name, a module, a file of weights, an ONNX file and a saved run all become this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.models.gguf.opened import GgufFile
from zoo.models.texts import Texts
from zoo.validate.ledger import Finding
from zoo.validate.runtimes.base import Runtime, Tensors
from zoo.validate.weights.held import Weight


@dataclass(frozen=True)
class Meaning:
    """What a candidate's weights mean, in the reference's terms."""

    decoded: Tensors = field(default_factory=dict)  # the reference's tensors that it holds rounded
    slack: float = 0.0  # how far its outputs may be from those on `decoded`, where that is only near
    why_no_layers: str | None = None
    why_unknown: str | None = None  # then nothing says what it should compute


@dataclass(frozen=True)
class Subject:
    runtime: Runtime
    start: Tensors = field(default_factory=dict)  # what the runtime is handed, under the reference's names
    held: tuple[Weight, ...] | None = None  # None for the model itself, which is not compared with itself
    label: str | None = None
    is_port: bool = False  # It is other code, whose exceptions are failures and not bad input.
    same_layers: bool = True
    extra_state: Mapping[str, Any] | None = None
    found: tuple[Finding, ...] = ()  # while it was read, or by the machine that saved its run
    meaning: Meaning | None = None  # where it is known without `held`, as of a saved run
    config: Any = None  # of transformers, where it brings its own
    texts: Texts | None = None
    copies: tuple[Weight, ...] = ()  # of tensors that the model ties and it stores again, rounded on their own
    gguf: GgufFile | None = None
