from typing import Annotated

from typer import Argument

from zoo.cli import parameters
from zoo.cli.output import say, say_json, say_table

EXAMPLES = ("zoo list 'resnet*'",)


def command(
    pattern: Annotated[str, Argument(metavar="[PATTERN]", help="Part of a name, or a pattern such as 'vgg*'.")] = "",
    as_json: parameters.Json = False,
) -> int:
    """List the models known by name, whether they are cached, and where their tolerances were recorded."""
    from zoo.pipeline.describe import describe_models

    models = describe_models(pattern)
    if as_json:
        say_json({"models": models})
    elif not models:
        say(f"no model matches {pattern!r}")
    else:
        rows = (
            (
                model["name"],
                model["library"],
                ",".join(map(str, model["input_shape"] or ("text",))),
                ("cached" if model["cached"] else "not cached")
                if model["public_weights"]
                else "none public: needs --random-weights",
                ", ".join(model["recorded_on"]) or "-",
            )
            for model in models
        )
        say_table(("model", "from", "input", "weights", "tolerances recorded on"), rows)
    return 0
