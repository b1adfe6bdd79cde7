"""What a conversion is asked to do, and what it reports. Plain data, without torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo.checkpoints.table import ONNX
from zoo.errors import BadInput
from zoo.models.options import BatchOptions, ModelOptions
from zoo.plain import parse_size

DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
QUANTIZE_MODES = ("int8-weights", "int8-dynamic", "int8-static")
_IN_PROVENANCE = (
    *("dtype", "quantize", "keep_float", "key", "strip_prefix", "drop_tied", "shard_size", "opset"),
    *("reduce_range", "random_weights", "model_args", "seed", "input_shape"),
)


@dataclass
class ConvertOptions:
    to: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    keep_float: Sequence[str] = ()
    model: str | None = None
    map_file: str | None = None
    key: str | None = None
    strip_prefix: str | None = None
    drop_tied: bool = False
    shard_size: int | str | None = None
    opset: int | None = None
    force: bool = False
    min_snr: float | None = None
    min_agreement: float | None = None
    reduce_range: bool = False
    device: str = "cpu"
    checkpoint: str | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    random_weights: bool = False
    seed: int = 0
    input_shape: tuple[int, ...] | None = None
    batch_size: int | None = None
    data: str | None = None
    inputs: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            asked = str(self.dtype).lower().removeprefix("torch.")
            self.dtype = DTYPE_NAMES.get(asked, asked)
            if self.dtype not in DTYPE_NAMES.values():
                raise BadInput(f"--dtype takes fp32, fp16 or bf16, not {asked!r}.")
        if self.quantize is not None:
            self.quantize = self.quantize.lower().replace("_", "-")
            if self.quantize not in QUANTIZE_MODES:
                raise BadInput(f"--quantize takes {', '.join(QUANTIZE_MODES)}, not {self.quantize!r}.")
        given = [self.keep_float] if isinstance(self.keep_float, str) else self.keep_float
        self.keep_float = [part.strip() for text in given for part in text.split(",") if part.strip()]
        if self.shard_size is not None:
            self.shard_size = parse_size("--shard-size", str(self.shard_size))
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise BadInput("--min-snr takes a number of decibels.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise BadInput("--min-agreement takes a share from 0 to 1.")

    def model_options(self, checkpoint: str | None) -> ModelOptions:
        return ModelOptions(checkpoint, self.key, self.map_file, self.model_args, self.random_weights, self.seed)

    @property
    def batch_options(self) -> BatchOptions:
        return BatchOptions(self.input_shape, self.batch_size, self.data, self.inputs, self.seed)

    @property
    def for_provenance(self) -> dict[str, Any]:
        return {name: _plain(getattr(self, name)) for name in _IN_PROVENANCE if getattr(self, name)}

    def refuse_unused(self, format: str, has_model: bool) -> None:
        """An option that would change nothing is refused, never ignored."""
        onnx = format == ONNX
        runs = has_model and bool(onnx or self.quantize)
        lossy = bool(self.quantize) or (onnx and self.dtype == "float16")
        needs = (
            (("keep_float",), self.quantize or self.dtype, "--quantize or --dtype"),
            (("min_snr",), lossy, "--quantize, or an fp16 ONNX file"),
            (("min_agreement",), lossy and has_model, "--quantize and a model"),
            (("opset",), onnx and has_model, "a model and an ONNX file to write"),
            (("reduce_range",), self.quantize == "int8-static", "--quantize int8-static"),
            (("drop_tied", "shard_size"), not onnx, "a weight format, not ONNX"),
            (("map_file", "model_args", "random_weights", "checkpoint"), has_model, "a model: add --model MODEL"),
            (("input_shape", "batch_size", "data", "inputs"), runs, "a model to run, for ONNX or --quantize"),
        )
        for names, met, what in needs:
            for name in names:
                value = getattr(self, name)
                if not met and value is not None and value is not False and value not in ([], {}):
                    flag = {"map_file": "map", "model_args": "model-arg"}.get(name, name.replace("_", "-"))
                    raise BadInput(f"--{flag} needs {what}.")
        if self.device.lower() != "cpu" and not (onnx and has_model):
            raise BadInput("--device chooses where an ONNX export is checked. Weights are converted on the CPU.")
        if self.quantize and self.dtype and (onnx or self.quantize != "int8-weights") and self.dtype != "float32":
            raise BadInput(f"--quantize {self.quantize} computes in float32 here: leave --dtype out.")
        if onnx and self.dtype == "bfloat16":
            raise BadInput("ONNX Runtime can't run a bf16 graph, so it could not be checked. Use --dtype fp16.")
        if self.quantize == "int8-static" and not onnx:
            raise BadInput("int8-static is a graph with calibrated activations: write an .onnx file.")
        if self.quantize in QUANTIZE_MODES[1:] and not has_model:
            raise BadInput(f"{self.quantize} needs the model's layers: add --model MODEL.")


@dataclass
class Quality:
    """Against float32. With no model there are no outputs, and `snr_db` is that of the worst tensor."""

    snr_db: float
    min_snr_db: float
    measured_on: str
    top1_agreement: float | None = None
    min_agreement: float | None = None
    calibrated_on: str | None = None
    tensor_snr_db: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        agrees = self.top1_agreement is None or self.top1_agreement >= (self.min_agreement or 0)
        return self.snr_db >= self.min_snr_db and agrees


@dataclass
class Conversion:
    format: str
    files: list[Path] = field(default_factory=list)  # the one to open comes first
    tensors: int = 0
    source_bytes: int = 0  # of the source's tensors
    mapping: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # how the result was verified, in words
    quality: Quality | None = None

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": True, **asdict(self), "files": list(map(str, self.files)), "bytes": self.bytes}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else repr(value)
