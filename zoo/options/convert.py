"""The options of `zoo convert`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from zoo.errors import BadInput
from zoo.flags import Flag, given, listed, one_of
from zoo.options.shared import BatchOptions, Building, Checked, Exporting, Floors
from zoo.plain import parse_size

DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_FORMATS = ("safetensors", "torch", "npz", "onnx", "gguf", "folder")
GGUF_MODES = ("q8_0", "q4_0", "q4_k")
INT4 = "int4-weights"
QUANTIZE_MODES = ("int8-weights", "int8-dynamic", "int8-static", INT4, *GGUF_MODES)
_ON_A_DEVICE = (INT4, "q4_0", "q4_k")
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
    base: Annotated[str | None, Flag("Merge a LoRA adapter into this model, file or folder.", "MODEL")] = None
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

    def writes_graphs(self, to: str) -> bool:
        return to == "onnx" or (to == "folder" and self.kv_cache)

    def refuse_unused(self, to: str, has_model: bool) -> None:
        """An option that would change nothing is refused, never ignored."""
        if to == "gguf":
            return self._refuse_unused_by_gguf()
        if self.quantize in GGUF_MODES:
            raise BadInput(f"{self.quantize} is a type of llama.cpp: write a .gguf file.")
        onnx = self.writes_graphs(to)
        if self.quantize == INT4 and not onnx:
            return self._refuse_unused_by_int4(to)
        if to == "folder" and not onnx and self.quantize:
            raise BadInput(
                f"from_pretrained can't read the codes of {self.quantize}. "
                "Write an .onnx file, or a file for zoo's loader, or use --dtype or int4-weights for a smaller folder."
            )
        runs = has_model and bool(onnx or self.quantize)
        lossy = bool(self.quantize) or (onnx and self.dtype == "float16")
        needs = (
            (("keep_float",), self.quantize or self.dtype, "--quantize or --dtype"),
            (("min_snr",), lossy, "--quantize, or an fp16 ONNX file"),
            (("min_agreement", "max_kl", "min_cosine"), lossy and has_model, "--quantize and a model"),
            (("opset", "dynamic", "kv_cache"), onnx and has_model, "a model and an ONNX file to write"),
            (("reduce_range",), self.quantize == "int8-static", "--quantize int8-static"),
            (("drop_tied", "shard_size"), not onnx, "a weight format, not ONNX"),
            (("map_file", "model_args", "random_weights", "checkpoint"), has_model, "a model: add --model MODEL"),
            (("input_shape", "batch_size", "data", "inputs", "task"), runs, "a model to run, for ONNX or --quantize"),
        )
        for names, met, what in needs:
            if not met and (found := given(self, *names)):
                raise BadInput(f"{found[0]} needs {what}.")
        if self.device.lower() != "cpu" and not (onnx and has_model):
            raise BadInput("--device is for an ONNX export, or for four bits. These weights are converted on the CPU.")
        if self.quantize and self.dtype and (onnx or self.quantize != "int8-weights") and self.dtype != "float32":
            raise BadInput(f"--quantize {self.quantize} computes in float32 here: leave --dtype out.")
        if onnx and self.dtype == "bfloat16":
            raise BadInput("ONNX Runtime can't run a bf16 graph, so it could not be checked. Use --dtype fp16.")
        if self.quantize == "int8-static" and not onnx:
            raise BadInput("int8-static is a graph with calibrated activations: write an .onnx file.")
        if self.quantize in QUANTIZE_MODES[1:] and not has_model:
            raise BadInput(f"{self.quantize} needs the model's layers: add --model MODEL.")

    def _refuse_unused_by_gguf(self) -> None:
        if self.quantize not in (None, *GGUF_MODES):
            raise BadInput(f"for GGUF, --quantize takes {', '.join(GGUF_MODES)}, and not {self.quantize}.")
        if self.quantize and self.dtype:
            raise BadInput("--quantize and --dtype both choose a GGUF file's types: give one of them.")
        if self.keep_float and not (self.quantize or self.dtype):
            raise BadInput("--keep-float needs --quantize or --dtype.")
        self._refuse_with_the_own_decoder("a GGUF file", "shard_size")

    def _refuse_unused_by_int4(self, to: str) -> None:
        if to != "folder":
            raise BadInput(f"{INT4} needs a config or a graph to be read by: write a folder, or an .onnx file.")
        self._refuse_with_the_own_decoder(f"a folder of {INT4}")

    def _refuse_with_the_own_decoder(self, result: str, *more: str) -> None:
        of_graphs = ("opset", "dynamic", "kv_cache", "reduce_range", "input_shape", "batch_size", "inputs")
        found = given(self, *of_graphs, "min_cosine", "drop_tied", *more)
        found += ["--task"] * (self.task not in (None, "generate"))
        if found:
            raise BadInput(f"{found[0]} does not apply to {result}.")
        if self.device.lower() != "cpu" and self.quantize not in _ON_A_DEVICE:
            raise BadInput(f"--device does not apply to {result} that is not calibrated, as q4_0 and q4_k are.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else repr(value)
