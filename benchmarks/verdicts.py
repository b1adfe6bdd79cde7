"""Planted faults caught, and honest candidates passed.

By default: faults in the layers of three models, and zoo beside the two usual rules on the same runs. It exits 1 if zoo
misses a fault, fails an honest port, or names the right layer for fewer than 90% of the faults.
With --by-kind: every kind of candidate, on tiny models and faults that are drawn from seeds.

Such a fault scales, shrinks, shifts or disturbs some rows of one tensor, or changes one activation. Its size is drawn
between the table's and 100%: as a share of the tensor's largest value, reached or not, or by its effect on the outputs.
It counts as caught only by a check other than the floors. A row is held to its weakest member, such as bf16.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from planted import by_kind, subjects
from planted.faults import faults_for
from planted.honest import HONEST
from torch.nn import functional

import zoo
from zoo.validate.devices import accelerators
from zoo.validate.devices import flags as torch_flags

RULES = {"rtol = atol = 1e-2": {"rtol": 1e-2, "atol": 1e-2}, "assert_close": {}}


def plain_run(module, inputs, labels, device, make_optimizer=None):
    """What a model-zoo test compares: outputs, loss, gradients, and the state after one step."""
    module, inputs, labels = module.to(device), inputs.to(device), labels.to(device)
    with torch_flags.arithmetic(device, "fp32", "reproducible"):
        with torch.no_grad():
            results = {"logits": module.eval()(inputs)}
        for layer in module.train().modules():
            layer.training = not isinstance(layer, torch.nn.Dropout)
        optimizer = make_optimizer(module) if make_optimizer else torch.optim.SGD(module.parameters(), lr=0.1)
        results["loss"] = functional.cross_entropy(module(inputs), labels)
        results["loss"].backward()
        optimizer.step()
    results |= {f"gradient {name}": held.grad for name, held in module.named_parameters() if held.grad is not None}
    return {name: held.detach().cpu() for name, held in (results | module.state_dict()).items()}


def judge(subject, port, keywords, seed, device):
    inputs, labels = subject.batch(seed)
    report = zoo.validate_model(
        subject.module, candidate=port, inputs=inputs, labels=labels, device=str(device), **keywords
    )
    expected = plain_run(subject.copy(), inputs, labels, accelerators.CPU)
    found = plain_run(port, inputs, labels, device, keywords.get("candidate_optimizer"))
    passed = {"zoo": report.passed}
    for rule, tolerances in RULES.items():
        try:
            torch.testing.assert_close(found, expected, **tolerances)
            passed[rule] = True
        except AssertionError:
            passed[rule] = False
    nearest = max(
        (check for check in report.checks if check.limit), key=lambda check: check.error / check.limit, default=None
    )
    margin = {"check": nearest.key, "share_of_limit": nearest.error / nearest.limit} if nearest else {}
    return {"model": subject.name, "seed": seed, "passed": passed, "culprit": report.culprit, **margin}


def print_table(faults, honest):
    print("| Rule | Faults caught | Right layer named | Honest runs passed |\n|---|---|---|---|")
    for rule in ("zoo", *RULES):
        caught = sum(not row["passed"][rule] for row in faults)
        named = f"{sum(row['culprit'] == row['site'] for row in faults)} of {len(faults)}" if rule == "zoo" else "-"
        calm = sum(row["passed"][rule] for row in honest)
        print(f"| {rule} | {caught} of {len(faults)} | {named} | {calm} of {len(honest)} |")
    for rows, pick, what in ((faults, min, "faintest fault"), (honest, max, "worst honest run")):
        if row := pick((row for row in rows if "check" in row), key=lambda row: row["share_of_limit"], default=None):
            print(
                f"{what}: {row['model']}, {row['port']}, {row['share_of_limit']:.2f} times the limit of {row['check']}"
            )


def every_kind(asked):
    faults, honest = [], []
    for name in by_kind.KINDS:
        for rows, count in ((faults, asked.faults), (honest, asked.honest)):
            for seed in range(asked.first_seed, asked.first_seed + count):
                rows.append(by_kind.run(name, seed, faulty=rows is faults))
                print(rows[-1], file=sys.stderr)
    print(accelerators.environment(accelerators.CPU))
    by_kind.print_table(faults, honest)
    if asked.json:
        asked.json.write_text(json.dumps({"faults": faults, "honest": honest}, indent=1))
    return int(not all(row["caught"] for row in faults) or not all(row["passed"] for row in honest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=subjects.NAMES, choices=subjects.NAMES)
    parser.add_argument("--seeds", type=int, default=20, help="for each honest port")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoint", help="ResNet-18's weights, where they can't be downloaded")
    parser.add_argument("--json", type=Path, help="write every run here")
    parser.add_argument("--by-kind", action="store_true")
    parser.add_argument("--faults", type=int, default=100, help="for each kind")
    parser.add_argument("--honest", type=int, default=112, help="for each kind")
    parser.add_argument("--first-seed", type=int, default=0)
    asked = parser.parse_args()
    if asked.by_kind:
        return every_kind(asked)
    device, faults, honest = accelerators.resolve(asked.device), [], []
    for name in asked.models:
        subject = subjects.subject(name, asked.image_size, asked.checkpoint)
        for fault in faults_for(subject):
            row = judge(subject, *fault.port(subject), asked.first_seed, device) | {
                "port": str(fault),
                "site": subject.sites[fault.site],
            }
            faults.append(row)
            print(row, file=sys.stderr)
        for seed in range(asked.first_seed, asked.first_seed + asked.seeds):
            for port_name, port in HONEST.items():
                honest.append(judge(subject, port(subject), {}, seed, device) | {"port": port_name})
                print(honest[-1], file=sys.stderr)
    print(accelerators.environment(device))
    print_table(faults, honest)
    if asked.json:
        asked.json.write_text(json.dumps({"faults": faults, "honest": honest}, indent=1))
    wrong = [row for row in faults if row["passed"]["zoo"]] + [row for row in honest if not row["passed"]["zoo"]]
    return int(bool(wrong) or sum(row["culprit"] == row["site"] for row in faults) < 0.9 * len(faults))


if __name__ == "__main__":
    sys.exit(main())
