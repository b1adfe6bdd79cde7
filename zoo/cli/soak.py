from typing import Annotated

from typer import Option

from zoo.cli import options
from zoo.cli.output import say, say_json, say_table
from zoo.plain import human_size


def command(
    model: options.Model,
    data: options.Data = None,
    inputs: options.Inputs = None,
    steps: options.Steps = 200,
    max_memory: Annotated[
        str | None, Option(metavar="4GB", help="A limit on peak memory: the process's, or on a GPU torch's there.")
    ] = None,
    min_accuracy: Annotated[float | None, Option(metavar="SHARE", help="A floor for the held-out accuracy.")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    algorithms: options.Algorithms = "reproducible",
    optimizer: options.Optimizer = "adam",
    freeze_norm: options.FreezeNorm = False,
    checkpoint: options.Checkpoint = None,
    key: options.Key = None,
    map_file: options.MapFile = None,
    model_arg: options.ModelArgs = None,
    random_weights: options.RandomWeights = False,
    seed: options.Seed = 0,
    input_shape: options.InputShape = None,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
) -> int:
    """Train for many steps, and check that the model learns and does not leak."""
    from zoo.models.options import BatchOptions, ModelOptions
    from zoo.validate.options import ValidateOptions

    building = ModelOptions(checkpoint, key, map_file, options.parse_model_args(model_arg), random_weights, seed)
    batches = BatchOptions(options.parse_shape(input_shape), batch_size, data, inputs, seed)
    asked = ValidateOptions(
        device, precision=precision, algorithms=algorithms, optimizer=optimizer, steps=steps, freeze_norm=freeze_norm
    )
    from zoo.pipeline.soak import soak

    report = soak(model, building, batches, asked, max_memory, min_accuracy)
    if as_json:
        say_json(report.to_dict())
        return 0 if report.passed else 1
    say(f"{report.model} on {report.device}: {report.steps} steps of {report.optimizer} on {report.data}\n")
    rows = ((check["name"], "passed" if check["passed"] else "FAILED", check["detail"]) for check in report.checks)
    say_table(("check", "result", "found"), rows)
    say(f"\npeak memory: {human_size(report.peak_memory_bytes)}")
    if report.held_out_accuracy is not None:
        say(f"held-out accuracy: {report.held_out_accuracy:.1%}")
    failed = [check["name"] for check in report.checks if not check["passed"]]
    say(f"FAILED: {', '.join(failed)}" if failed else f"passed: {len(report.checks)} checks")
    return 0 if report.passed else 1
