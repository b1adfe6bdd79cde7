"""A passing `zoo validate resnet18` beside a plain script that runs the same work in float32 and float64."""

import argparse
import os
import sys

from measuring import ZOO, measure

PLAIN = """
import copy, sys, timm, torch
from safetensors.torch import load_file
model = timm.create_model("resnet18")
model.load_state_dict(load_file(sys.argv[1]))
inputs, labels, results = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)), []
for dtype in (torch.float32, torch.float64):
    module = copy.deepcopy(model).to(dtype)
    with torch.no_grad():
        logits = module.eval()(inputs.to(dtype))
    torch.nn.functional.cross_entropy(module.train()(inputs.to(dtype)), labels).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    results.append([logits, *(held.grad for held in module.parameters()), *module.state_dict().values()])
print(max(float((one - other).abs().max()) for one, other in zip(*results)))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    from zoo.models import pretrained, registry

    plain = [sys.executable, "-c", PLAIN, pretrained.pull(registry.resolve("resnet18"))]
    os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    commands = {
        "zoo validate": [*ZOO, "validate", "resnet18", "--device", "cpu"],
        "plain script": plain,
        "plain script, with huge pages as zoo asks for them": ["env", "THP_MEM_ALLOC_ENABLE=1", *plain],
    }
    costs = measure(commands, asked.rounds)
    print("| Run | Time and peak memory | zoo's time against it |\n|---|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {cost} | {costs['zoo validate'].median / cost.median:.2f} |")


if __name__ == "__main__":
    main()
