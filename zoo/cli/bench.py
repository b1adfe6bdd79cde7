from typing import Annotated

from typer import Option

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table, say_verdict
from zoo.options import ABOUT_THE_VERDICT, BatchOptions, ValidateOptions
from zoo.plain import human_size

EXAMPLES = ("zoo bench resnet18 --executor eager,channels-last --checks inference",)


@parameters.with_flags(ValidateOptions, without=(*ABOUT_THE_VERDICT, "steps"))
def command(
    model: parameters.Model,
    *,
    keywords: parameters.Keywords,
    runs: Annotated[int, Option(metavar="N", help="Timed runs of each kind.")] = 10,
    warmup: Annotated[int, Option(metavar="N", help="Runs before those.")] = 3,
    expect_kernels: Annotated[
        str | None,
        Option(metavar="PATTERN", help="Fail unless a kernel matches, such as cudnn, onednn or QLinearConv."),
    ] = None,
    profile: Annotated[str | None, Option(metavar="FILE", help="Write a Chrome trace.")] = None,
    as_json: parameters.Json = False,
) -> int:
    """Measure speed and memory. --device, --executor, --precision and --algorithms take lists with commas."""
    from zoo.pipeline.names import check_names

    BatchOptions(batch_size=keywords["batch_size"], input_shape=keywords["input_shape"])  # refuses a huge one
    check_names(model, keywords)
    from zoo.pipeline.bench import bench

    found = bench(model, keywords, runs, warmup, expect_kernels, profile)
    if as_json:
        say_json(found)
        return 0 if found["passed"] else 1
    machine = found["environment"]
    hardware = machine.get("gpu") or f"{machine['cpu']}, {machine['threads']} threads"
    say(f"{keywords['candidate'] or model}, batch {found['batch']}, on {hardware}, torch {machine['torch']}\n")
    settings = ("device", "executor", "precision", "algorithms", "stage")
    measured = [row for row in found["results"] if not row["not_run"]]
    rows = (
        (
            *(row[name] for name in settings),
            f"{row['median_ms']:.4g} ms",
            f"{row['spread_ms']:.2g} ms",
            f"{row['samples_per_second']:,.1f}",
            human_size(row["peak_memory_bytes"])
            + (f", GPU {human_size(row['peak_gpu_memory_bytes'])}" if row["peak_gpu_memory_bytes"] else ""),
            "" if row["compile_seconds"] is None else f"{row['compile_seconds']:.1f} s",
        )
        for row in measured
    )
    say_table((*settings, "median", "spread", "samples/s", "peak memory", "compile"), rows)
    for row in found["results"]:
        say(
            f"\n{' '.join(row[name] for name in settings)}: "
            + (f"not run: {row['not_run']}" if row["not_run"] else "top kernels")
        )
        for kernel in row["kernels"]:
            say(f"  {kernel['share']:6.1%}  {kernel['name'][:100]}")
    if profile:
        say(f"\nwrote {profile}")
    if missing := found["without_expected_kernels"]:
        say_verdict(f"\nFAILED: no kernel matches {expect_kernels!r} under {'; '.join(missing)}")
    elif not measured:
        say_verdict("\nFAILED: nothing was measured")
    elif expect_kernels is not None:
        say_verdict(f"\npassed: a kernel matches {expect_kernels!r}")
    return 0 if found["passed"] else 1
