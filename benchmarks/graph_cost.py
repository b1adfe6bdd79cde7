"""What judging a graph node by node costs: ResNet-18's beside the module's own validation, and SmolLM2's memory.

It exits 1 if the graph takes longer than the module, or SmolLM2 more than 2 GiB above its weights.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ZOO, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--smollm2", help="its folder from `zoo convert --kv-cache`, to spare the export")
    asked, validate = parser.parse_args(), [*ZOO, "validate", "--device", "cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        graph, folder = f"{scratch}/resnet18.onnx", asked.smollm2 or f"{scratch}/smollm2/"
        subprocess.run([*ZOO, "convert", "resnet18", graph], check=True, stdout=subprocess.DEVNULL)
        if not asked.smollm2:
            subprocess.run(
                [*ZOO, "convert", "smollm2_135m", folder, "--kv-cache"], check=True, stdout=subprocess.DEVNULL
            )
        costs = measure({"graph": [*validate, graph], "module": [*validate, "resnet18"]}, asked.rounds)
        (large,) = measure({"SmolLM2": [*validate, folder]}, 1).values()
        above = large.peak_bytes - sum(path.stat().st_size for path in Path(folder, "onnx").iterdir())
    print(f"ResNet-18's graph: {costs['graph']}\nResNet-18 as a module: {costs['module']}")
    print(f"SmolLM2's graph: {large}, which is {above / 2**30:.2f} GiB above its weights")
    return int(costs["graph"].median > costs["module"].median or above > 2 << 30)


if __name__ == "__main__":
    sys.exit(main())
