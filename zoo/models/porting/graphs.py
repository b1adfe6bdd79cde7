"""Reads batch-norm settings from the graph file beside the weights, which do not hold them."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from zoo.checkpoints.io.regions import FileRegion
from zoo.errors import blaming
from zoo.models.porting.layers import split_name


class NormSettings(NamedTuple):
    epsilon: float
    ignores_scale: bool = False


def norm_settings(weights: Path, format: str) -> tuple[Path | None, dict[str, NormSettings]]:
    """The graph file, if there is one, and the settings of each layer in it."""
    if format == "mxnet":
        name, read = re.sub(r"-\d+$", "", weights.stem) + "-symbol.json", _from_symbol
    elif format == "caffe2" and re.search("init|exec", weights.name, re.I):
        name, read = re.sub("(?i)(.*)(init|exec)", r"\1predict", weights.name), _from_predict_net
    else:
        return None, {}
    graph = next((path for path in sorted(weights.parent.iterdir()) if path.name.lower() == name.lower()), None)
    if graph is None:
        return None, {}
    with blaming(f"can't read the graph {graph}", "It says how batch norm was set. Repair it, or move it away."):
        return graph, read(graph)


def _from_symbol(path: Path) -> dict[str, NormSettings]:
    nodes, found = json.loads(path.read_bytes())["nodes"], {}
    for node in nodes:
        if node["op"] in ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm"):
            given = node.get("param", {}) | node.get("attr", {}) | node.get("attrs", {})
            # The graph leaves out what is at the operator's defaults.
            fixed = str(given.get("fix_gamma", "True")).lower() in ("true", "1")
            found[split_name(nodes[node["inputs"][1][0]]["name"])[0]] = NormSettings(
                float(given.get("eps", 1e-3)), fixed
            )
    return found


def _from_predict_net(path: Path) -> dict[str, NormSettings]:
    from zoo.checkpoints.formats.caffe2 import arguments, read_operators

    with open(path, "rb") as file:
        operators = read_operators(FileRegion(file))
    found = {}
    for operator in operators:
        if operator.type == b"SpatialBN":
            epsilon = arguments(operator).get("epsilon")
            found[split_name(operator.input[1].decode())[0]] = NormSettings(epsilon.f if epsilon else 1e-5)
    return found
