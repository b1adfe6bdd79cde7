"""Options that several commands share, so that they are spelled and parsed alike."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from typer import Argument, Option

from zoo.errors import BadInput

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A name from `zoo list`, timm:NAME, torchvision:NAME, hf:ORG/REPO, or a factory such as file.py:function.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, Option("--force", help="Replace an existing file.")]
Checkpoint = Annotated[str | None, Option("--checkpoint", metavar="FILE", help="Weights to use in place of MODEL's.")]
Key = Annotated[str | None, Option("--key", metavar="NAME", help="Which set of weights to take from the file.")]
MapFile = Annotated[str | None, Option("--map", metavar="FILE", help='TOML: "file\'s layer" = "model\'s layer".')]
ModelArgs = Annotated[
    list[str] | None,
    Option("--model-arg", metavar="NAME=VALUE", help="An argument for the model's builder. Repeatable."),
]
RandomWeights = Annotated[bool, Option("--random-weights", help="Seeded random weights in place of pretrained ones.")]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, max=2**32 - 1, help="Seed of random weights and batches.")]
InputShape = Annotated[str | None, Option("--input-shape", metavar="3,224,224", help="The shape of one sample.")]
BatchSize = Annotated[int | None, Option("--batch-size", metavar="N", help="Samples in a batch.")]
Data = Annotated[str | None, Option("--data", metavar="DIR", help="A folder of samples, or of one folder per class.")]
Inputs = Annotated[
    str | None, Option("--inputs", metavar="FILE", help="A tensor file with the model's inputs, and optionally labels.")
]
Device = Annotated[str, Option("--device", metavar="auto|cpu|gpu|cuda:N", help="Where to run.")]
MinSnr = Annotated[
    float | None,
    Option(
        "--min-snr", metavar="DB", help="The floor for a lossy file. Default: 20 for int8, 25 for bf16, 40 for fp16."
    ),
]
MinAgreement = Annotated[
    float | None, Option("--min-agreement", metavar="SHARE", help="The floor for top-1 agreement. Default: 0.5.")
]
Source = Annotated[str, Argument(metavar="SOURCE", help="A MODEL, a file, a shard index, a folder or a URL.")]
Candidate = Annotated[
    str | None,
    Option("--candidate", metavar="FILE", help="Weights, an ONNX file or a factory to use in MODEL's place."),
]
Checks = Annotated[str, Option("--checks", metavar="LIST", help="inference, training, or both.")]
Precision = Annotated[str, Option("--precision", metavar="NAME", help="fp32, tf32, bf16 or fp16.")]
Algorithms = Annotated[str, Option("--algorithms", metavar="NAME", help="reproducible or fastest.")]
Executor = Annotated[
    str,
    Option(
        "--executor",
        metavar="NAME",
        help="eager, channels-last, export, compile, recompute, data-parallel or onnxruntime.",
    ),
]
Exact = Annotated[bool, Option("--exact", help="Also demand the same bits as the eager run on this device.")]
Optimizer = Annotated[
    str, Option("--optimizer", metavar="adam:lr=1e-3", help="sgd, adam, adamw, adagrad or adadelta, with options.")
]
Steps = Annotated[int, Option("--steps", metavar="N", help="How many training steps.")]
FreezeNorm = Annotated[bool, Option("--freeze-norm", help="Train with batch norm's statistics frozen.")]
Record = Annotated[bool, Option("--record", help="Measure several seeds, and write the limits to MODEL.toml.")]
Tolerances = Annotated[
    str | None, Option("--tolerances", metavar="DIR", help="The folder of records. Default: ./tolerances.")
]
Expect = Annotated[
    str | None, Option("--expect", metavar="FILE", help="The logits or output that --inputs should give.")
]
Out = Annotated[str | None, Option("--out", metavar="DIR", help="Write results.json, junit.xml and report.html here.")]


def as_keywords(given: Mapping[str, Any], leave_out: Iterable[str] = ()) -> dict[str, Any]:
    """A command's parameters as the library's keywords. Call it first, with `locals()`."""
    keywords = {name: value for name, value in given.items() if name not in (*leave_out, "as_json", "model_arg")}
    return keywords | {
        "model_args": parse_model_args(given["model_arg"]),
        "input_shape": parse_shape(given["input_shape"]),
    }


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    sizes = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("()[], "))
    if not all(size.isdecimal() for size in sizes):
        raise BadInput(f"--input-shape takes the sizes of one sample, such as 3,224,224, not {text!r}.")
    return tuple(map(int, sizes))


def parse_model_args(pairs: Iterable[str] | None) -> dict[str, Any]:
    arguments = {}
    for pair in pairs or ():
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise BadInput(f"--model-arg takes NAME=VALUE, such as num_classes=10, not {pair!r}.")
        try:
            arguments[name] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            arguments[name] = text
    return arguments
