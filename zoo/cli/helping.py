"""`--help`: a command's options in groups, and examples."""

from typing import Any

from typer.core import TyperCommand

_FEW = 6  # So few options need no groups.
# An option that is in no group comes last, under "Output".
GROUPS = {
    "What to write": "--to --dtype --quantize --keep-float --reduce-range --base --strip-prefix --drop-tied "
    "--shard-size --force",
    "ONNX": "--opset --dynamic --kv-cache",
    "What to run": "--all --candidate --checks --probe --device --provider --precision --executor --algorithms",
    "A server": "--server --server-model --server-timeout",
    "The model": "--model --checkpoint --key --map --model-arg --random-weights --seed --task",
    "Inputs": "--data --inputs --input-shape --batch-size",
    "Training": "--loss --optimizer --steps --freeze-norm",
    "Timing": "--runs --warmup --profile",
    "Jobs": "--jobs --timeout --scheduler --fresh",
    "The verdict": "--strict --allow --exact --output --expect --repro --expect-kernels --max-memory --min-accuracy "
    "--baseline",
    "Limits on a lossy file": "--min-snr --min-agreement --max-kl --min-cosine",
    "Records and saved runs": "--record --tolerances --save-run --run",
}


class Command(TyperCommand):
    """Its epilog holds examples, one to a line."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {item: row for item in self.get_params(ctx) if (row := item.get_help_record(ctx))}
        options = {item.opts[0]: row for item, row in rows.items() if item.param_type_name == "option"}
        sections = {"Arguments": [row for item, row in rows.items() if item.param_type_name == "argument"]}
        is_grouped = len(options) > _FEW
        for title, flags in GROUPS.items() if is_grouped else ():
            sections[title] = [options.pop(flag) for flag in flags.split() if flag in options]
        sections["Output" if is_grouped else "Options"] = list(options.values())
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries)

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        super().format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")  # Not wrapped, so that it can be copied.

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        pass
