"""One run of one kind of candidate, with or without a fault. All of it follows from the seed."""

import random
import tempfile
import warnings
from contextlib import chdir

import torch

import zoo
from planted import drawn
from planted.kinds import KINDS
from zoo.validate.core.report import FLOORED


def run(name, seed, faulty, below=1):
    """With `below`, faults start at that share of the size that must be caught."""
    kind, chance = KINDS[name], random.Random(f"{name} {seed} {faulty}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        model, way = drawn.model(chance), chance.choice(list(kind.ways))
        row = {"kind": name, "seed": seed, "model": model.name, "way": way}
        module = model.module
        while faulty and module is model.module:
            in_code = kind.in_outputs is not None and chance.random() < 0.3
            smallest = min(kind.in_weights, kind.in_outputs or 1) * below
            planted = drawn.fault(chance, model, smallest, in_code)
            if kind.must_catch(planted) or below < 1:
                module = planted.module
                row |= {"fault": planted.what, "in_tensor": planted.in_tensor, "in_outputs": planted.in_outputs}
        keywords = {"inputs": model.inputs, "device": "cpu"} | kind.make(way, module, model)
        report = zoo.validate_model(model.module, **keywords)
    # A fault must be found as one. That it also pushes the quality under a floor does not count.
    caught = any(check.unit not in FLOORED for check in report.failed_checks)
    return row | {"passed": report.passed, "caught": caught, "summary": report.summary}


def print_table(faults, honest):
    print("| Candidate | Catches a change in a tensor of | or in the outputs of | Faults caught | Honest runs passed |")
    print("|---|---|---|---|---|")
    for name, kind in KINDS.items():
        caught, passed = (
            [row[key] for row in rows if row["kind"] == name] for rows, key in ((faults, "caught"), (honest, "passed"))
        )
        sizes = [f"{100 * size:g}%" if size and size <= 1 else "" for size in (kind.in_weights, kind.in_outputs)]
        sizes[0] += ", in a matrix" * kind.only_matrices
        print(f"| {name} | {' | '.join(sizes)} | {sum(caught)} of {len(caught)} | {sum(passed)} of {len(passed)} |")
