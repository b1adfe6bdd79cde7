from zoo.cli import parameters
from zoo.cli.output import say, say_json

EXAMPLES = ("zoo pull resnet18",)


def command(model: parameters.Model, as_json: parameters.Json = False) -> int:
    """Download a model's weights, verify them, and print their path."""
    from zoo.models import companions, pretrained, registry
    from zoo.models.onnx.finding import graph_of

    record = pretrained.completed(registry.resolve(model))
    path = (graph := graph_of(model)) or pretrained.pull(record)
    if not graph:
        companions.companion_files(record, or_cached=True)  # A tokenizer and configs, for working offline.
    if as_json:
        say_json({"model": record.name, "path": str(path)})
    else:
        say(str(path))
    return 0
