"""The options of `zoo convert`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from zoo.errors import BadInput
from zoo.flags import Flag, listed, one_of
from zoo.options.shared import BatchOptions, Building, Checked, Exporting, Floors
from zoo.plain import parse_size

DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_FORMATS = ("safetensors", "torch", "npz", "onnx", "gguf", "folder")
GGUF_MODES = ("q8_0", "q4_0", "q4_k")
INT4 = "int4-weights"
INT8_MODES = ("int8-weights", "int8-dynamic", "int8-static")
QUANTIZE_MODES = (*INT8_MODES, INT4, *GGUF_MODES)
OF_A_BATCH = ("input_shape", "batch_size", "data", "inputs", "task")
OF_A_TEXT = ("data", "min_snr", "min_agreement", "max_kl")
_IN_PROVENANCE = (
    *("dtype", "quantize", "keep_float", "key", "strip_prefix", "drop_tied", "shard_size", "opset"),
    *("reduce_range", "random_weights", "model_args", "seed", "input_shape", "task", "dynamic", "kv_cache"),
)


@dataclass(kw_only=True)
class _Writing(Checked):
    to: Annotated[str | None, Flag(f"{', '.join(_FORMATS)}. Default: by DEST.", "FORMAT", choices=_FORMATS)] = None
    dtype: Annotated[str | None, Flag("The type of the floats.", "fp32|fp16|bf16", choices=tuple(DTYPE_NAMES))] = None
    quantize: Annotated[
        str | None,
        Flag(
            f"int8-weights, int8-dynamic, int8-static or {INT4}. For GGUF: {', '.join(GGUF_MODES)}.",
            "MODE",
            choices=QUANTIZE_MODES,
        ),
    ] = None
    keep_float: Annotated[
        Sequence[str], Flag("Layers that --quantize and --dtype spare. Repeatable.", "PATTERN", list[str])
    ] = ()
    reduce_range: Annotated[bool, Flag("For int8-static: 7-bit weights in all layers.")] = False
    model: Annotated[str | None, Flag("Fit the file to this model.", "MODEL")] = None
    base: Annotated[str | None, Flag("What SOURCE was fine-tuned from. A LoRA adapter is merged into it.", "MODEL")] = (
        None
    )
    strip_prefix: Annotated[str | None, Flag("Remove this from the start of names.", "TEXT")] = None
    drop_tied: Annotated[bool, Flag("Store tied tensors once.")] = False
    shard_size: Annotated[int | str | None, Flag("Write shards and an index.", "2GB", str)] = None
    device: Annotated[
        str,
        Flag("Where four bits are calibrated, and an ONNX file is checked.", "cpu|gpu|cuda:N", choices=("cpu", "gpu")),
    ] = "cpu"
    force: Annotated[bool, Flag("Replace an existing file, or the model in a folder.")] = False


@dataclass(kw_only=True)
class ConvertOptions(BatchOptions, Building, Floors, Exporting, _Writing):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None:
            asked = str(self.dtype).lower().removeprefix("torch.")
            self.dtype = DTYPE_NAMES.get(asked, asked)
            if self.dtype not in DTYPE_NAMES.values():
                raise BadInput(f"--dtype takes fp32, fp16 or bf16, not {asked!r}.")
        if self.quantize is not None:
            typed = self.quantize.strip().lower().replace("-", "_")
            self.quantize = typed if typed in GGUF_MODES else one_of("--quantize", self.quantize, QUANTIZE_MODES)
        self.keep_float = listed(self.keep_float)
        if self.shard_size is not None:
            self.shard_size = parse_size("--shard-size", str(self.shard_size))

    @property
    def for_provenance(self) -> dict[str, Any]:
        return {name: _plain(getattr(self, name)) for name in _IN_PROVENANCE if getattr(self, name)}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else repr(value)
