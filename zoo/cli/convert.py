from typing import Annotated

from typer import Argument

from zoo.checkpoints.table import FOLDER
from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table, say_verdict
from zoo.options import ConvertOptions
from zoo.plain import human_size

EXAMPLES = (
    "zoo convert weights.pt weights.safetensors --dtype fp16",
    "zoo convert resnet18 int8.onnx --quantize int8-static --data photos/",
    "zoo convert hf:HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize q4_0",
)


@parameters.with_flags(ConvertOptions)
def command(
    source: parameters.Source,
    dest: Annotated[
        str,
        Argument(metavar="DEST", help="Ends in .safetensors, .pt, .pth, .bin, .npz, .onnx, .gguf, or / for a folder."),
    ],
    *,
    keywords: parameters.Keywords,
    as_json: parameters.Json = False,
) -> int:
    """Convert or quantize weights, and check the result before it gets its name."""
    from zoo.pipeline.convert.run import convert_checkpoint

    result = convert_checkpoint(source, dest, **keywords)
    if as_json:
        say_json(result.to_dict())
        return 0
    if result.mapping:
        say_table(("file's layer", "model's layer"), result.mapping.items())
    for note in result.notes:
        say(f"note: {note}")
    quality = result.quality
    if quality and quality.tensor_snr_db:
        say_table(
            ("tensor", "signal to noise"), ((name, f"{snr:.1f} dB") for name, snr in quality.tensor_snr_db.items())
        )
    more = f" and {len(result.files) - 1} more beside it" if len(result.files) > 1 else ""
    written = f"{dest}, with {len(result.files)} files" if result.format == FOLDER else f"{result.files[0]}{more}"
    before = (
        f" (the source's tensors: {human_size(result.source_bytes)})"
        if keywords["quantize"] or keywords["dtype"]
        else ""
    )
    say_verdict(f"wrote {written}: {result.format}, {result.tensors} tensors, {human_size(result.bytes)}{before}")
    for check in result.checks:
        say(f"  {check}")
    if quality:
        say(f"  signal to noise: {quality.snr_db:.1f} dB (floor {quality.min_snr_db:g}), on {quality.measured_on}")
        for figure in quality.figures:
            say(f"  {figure}")
        if quality.calibrated_on:
            say(f"  calibrated on {quality.calibrated_on}")
    for gap in result.unchecked:
        say(f"  {gap['kind']}: {gap['what']} ({gap['why']})")
    return 0
