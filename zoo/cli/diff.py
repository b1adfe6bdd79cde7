from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table, say_verdict

EXAMPLES = ("zoo diff weights.pt weights.safetensors", "zoo diff half.safetensors weights.pt --rtol 1e-3 --atol 1e-7")


def command(
    a: Annotated[str, Argument(metavar="A", help="A MODEL, a file, a shard index, a folder or a URL.")],
    b: Annotated[str, Argument(metavar="B", help="Another one, in any format.")],
    rtol: Annotated[float | None, Option(metavar="X", help="Allow this share of each value of B.")] = None,
    atol: Annotated[float | None, Option(metavar="X", help="Allow this absolute difference.")] = None,
    key_a: Annotated[str | None, Option(metavar="NAME", help="Which set of weights to take from A.")] = None,
    key_b: Annotated[str | None, Option(metavar="NAME", help="Which set of weights to take from B.")] = None,
    as_json: parameters.Json = False,
) -> int:
    """Compare two checkpoints tensor by tensor: bitwise, unless a tolerance is given."""
    from zoo.checkpoints.checkpoint import listing
    from zoo.checkpoints.compare import compare
    from zoo.pipeline.load import open_checkpoint

    with open_checkpoint(a, key=key_a) as first, open_checkpoint(b, key=key_b) as second:
        result = compare(first, second, rtol, atol)
    if as_json:
        say_json({"passed": result.passed, **asdict(result)})
    elif result.passed:
        how = "bit for bit" if rtol is None and atol is None else f"within rtol {rtol or 0:g} and atol {atol or 0:g}"
        say_verdict(f"same: all {result.compared} tensors are equal {how}")
    else:
        say_table(("tensor", "difference"), ((item.name, item.detail) for item in result.differences))
        say_verdict(f"\ndifferent: {len(result.differences)} listed above; {result.compared} tensors are in both")
    for side, names in result.skipped.items() if not as_json else ():
        if names:
            say(f"not compared in {side.upper()}: {listing(names, 12)}")
    return 0 if result.passed else 1
