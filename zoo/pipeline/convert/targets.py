"""The kinds of output. The first row that takes a destination writes it."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from zoo.checkpoints.table import FOLDER, GGUF, ONNX
from zoo.errors import BadInput
from zoo.flags import given
from zoo.options import ConvertOptions
from zoo.options.convert import GGUF_MODES, INT4, INT8_MODES
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.result import Conversion


class Writer(Protocol):
    def options_used(self, asked: ConvertOptions, has_model: bool) -> Iterable[str]:
        """Those of `_NEEDS` that change the result. Raises BadInput for options that contradict each other."""

    def convert(self, origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
        """Writes it aside, has it judged, and then gives it its name."""


class Target(NamedTuple):
    module: str  # of this package. It is imported on use, as most need torch.
    noun: str
    takes: Callable[[str, ConvertOptions], bool]  # the format, and the options
    modes: tuple[str, ...]  # of --quantize
    is_traced: bool = False  # It is made by running the model.
    is_of_a_graph: bool = False  # Its source is an ONNX file, which is a model by itself.
    has_config: bool = False  # It holds a transformers model under its saved names, with its settings and tokenizer.

    @property
    def writer(self) -> Writer:
        return cast(Writer, import_module(f"{__package__}.{self.module}"))

    def refuse_unused(self, asked: ConvertOptions, has_model: bool) -> None:
        """An option that would change nothing is refused, never ignored."""
        if asked.quantize not in (None, *self.modes):
            others = " or ".join(dict.fromkeys(one.noun for one in reversed(TARGETS) if asked.quantize in one.modes))
            raise BadInput(
                f"for {self.noun}, --quantize takes {', '.join(self.modes)}. For the codes of {asked.quantize}, "
                f"write {others}."
            )
        used = {*self.writer.options_used(asked, has_model), *(_OF_A_MODEL if has_model else ())}
        used |= {"keep_float"} if asked.quantize or asked.dtype else set()
        used |= {"device"} if asked.device.lower() == "cpu" else set()
        for names, what in _NEEDS.items():
            if found := given(asked, *(name for name in names if name not in used)):
                raise BadInput(f"{found[0]} does not apply to {self.noun} with these options: it needs {what}.")
        if asked.quantize not in (None, "int8-weights") and not (has_model or self.is_of_a_graph):
            raise BadInput(f"{asked.quantize} needs the model's layers: add --model MODEL.")


TARGETS = [
    Target("from_graph", "an .onnx file", lambda to, asked: to == ONNX, (*INT8_MODES, INT4), is_of_a_graph=True),
    Target(
        "to_onnx",
        "an .onnx file",
        lambda to, asked: to == ONNX or (to == FOLDER and asked.kv_cache),
        (*INT8_MODES, INT4),
        is_traced=True,
    ),
    Target("to_folder", "a folder", lambda to, asked: to == FOLDER, (INT4,), has_config=True),
    Target("to_gguf", "a .gguf file", lambda to, asked: to == GGUF, GGUF_MODES, has_config=True),
    Target("to_weights", "a file of weights", lambda to, asked: True, INT8_MODES[:2]),
]

_OF_A_MODEL = ("map_file", "model_args", "random_weights", "checkpoint")
_NEEDS = {
    ("keep_float",): "--quantize or --dtype",
    ("min_snr",): "--quantize, or a 16-bit result that is run",
    ("min_agreement", "max_kl"): "a model, and --quantize or a 16-bit result that is run",
    ("min_cosine",): "a model that embeds, and int8 or a 16-bit result that is run",
    ("opset", "dynamic", "kv_cache"): "a model and an ONNX file to write",
    ("reduce_range",): "--quantize int8-static",
    ("drop_tied", "shard_size"): "a file of weights, or a folder of them",
    _OF_A_MODEL: "a model: add --model MODEL",
    ("input_shape", "batch_size", "inputs", "task"): "a model to run, for ONNX or int8",
    ("data",): "a model to run, for ONNX, GGUF or --quantize",
    ("device",): "an ONNX export, or four bits",
}
