from typing import Annotated

from typer import Argument, Option

from zoo.cli import options
from zoo.cli.output import say, say_json, say_table
from zoo.plain import human_size


def command(
    source: options.Source,
    dest: Annotated[str, Argument(metavar="DEST", help="Ends in .safetensors, .pt, .pth, .bin, .npz or .onnx.")],
    to: Annotated[str | None, Option(metavar="FORMAT", help="safetensors, torch, npz or onnx.")] = None,
    dtype: Annotated[str | None, Option(metavar="fp32|fp16|bf16", help="The type of the floats.")] = None,
    quantize: Annotated[str | None, Option(metavar="MODE", help="int8-weights, int8-dynamic or int8-static.")] = None,
    keep_float: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Layers that --quantize and --dtype spare. Repeatable.")
    ] = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    reduce_range: Annotated[
        bool, Option("--reduce-range", help="For int8-static: 7-bit weights in all layers.")
    ] = False,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Fit the file to this model.")] = None,
    checkpoint: options.Checkpoint = None,
    map_file: options.MapFile = None,
    key: options.Key = None,
    strip_prefix: Annotated[str | None, Option(metavar="TEXT", help="Remove this from the start of names.")] = None,
    drop_tied: Annotated[bool, Option("--drop-tied", help="Store tied tensors once.")] = False,
    shard_size: Annotated[str | None, Option(metavar="2GB", help="Write shards and an index.")] = None,
    opset: Annotated[int | None, Option(metavar="N", help="The ONNX operator set.")] = None,
    device: Annotated[str, Option(metavar="cpu|gpu|cuda:N", help="Where an ONNX file is checked.")] = "cpu",
    model_arg: options.ModelArgs = None,
    random_weights: options.RandomWeights = False,
    seed: options.Seed = 0,
    input_shape: options.InputShape = None,
    batch_size: options.BatchSize = None,
    data: options.Data = None,
    inputs: options.Inputs = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> int:
    """Convert or quantize weights, and check the result before it gets its name."""
    keywords = options.as_keywords(locals(), leave_out=("source", "dest")) | {"keep_float": keep_float or ()}
    from zoo.pipeline.convert import convert_checkpoint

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
    before = f" (the source's tensors: {human_size(result.source_bytes)})" if quantize or dtype else ""
    say(f"wrote {result.files[0]}{more}: {result.format}, {result.tensors} tensors, {human_size(result.bytes)}{before}")
    for check in result.checks:
        say(f"  {check}")
    if quality:
        say(f"  signal to noise: {quality.snr_db:.1f} dB (floor {quality.min_snr_db:g}), on {quality.measured_on}")
        if quality.top1_agreement is not None:
            say(f"  top-1 agreement with float32: {quality.top1_agreement:.1%} (floor {quality.min_agreement:.0%})")
        if quality.calibrated_on:
            say(f"  calibrated on {quality.calibrated_on}")
    return 0
