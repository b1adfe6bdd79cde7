"""Models that nobody here wrote: each must pass against itself and a copy, in bf16 too, show a 1% fault, and export.

A model counts if its stock code runs; in bf16 and for export, if torch itself can do that. It exits 1 if under 99.5% of
the verdicts are right, or under 95% of the exports.
"""

import argparse
import copy
import importlib
import json
import logging
import random
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import zoo
from zoo.child import Child, Ended

SOURCES = ("transformers", "timm", "torchvision", "torch")
LEAST_RIGHT, LEAST_EXPORTED = 0.995, 0.95
RIGHT, NOT_STOCK = "right", "torch can't"
_SECONDS = 300  # for one question about one model


def source(name):
    return importlib.import_module(f"strangers.of_{name}")


def judged(specimen, how, **more):
    return zoo.validate_model(specimen.module, **specimen.options, **how, **more)


def passes(report):
    return RIGHT if report.passed else report.summary


def against_itself(specimen, how):
    return passes(judged(specimen, how))


def against_a_copy(specimen, how):
    return passes(judged(specimen, how, candidate=copy.deepcopy(specimen.module)))


def in_bf16(specimen, how):
    try:
        with torch.autocast("cpu", torch.bfloat16):
            specimen.call()
    except Exception:
        return NOT_STOCK
    return passes(judged(specimen, how, precision="bf16"))


def with_a_fault(specimen, how):
    """One layer's result is 1% too large."""
    port, places = copy.deepcopy(specimen.module), _layers_that_show(specimen)
    if not places:
        return NOT_STOCK
    place = random.Random(how["seed"]).choice(places)
    port.get_submodule(place).register_forward_hook(
        lambda _, given, result: tree_map_only(_is_float, lambda held: held * 1.01, result)
    )
    report = judged(specimen, how, candidate=port, checks="inference")
    is_placed = not report.passed and f"{place or '(model)'}.".startswith(f"{report.culprit}.")
    is_placed = is_placed and not _has_layers(port.get_submodule(report.culprit.replace("(model)", "")))
    return RIGHT if is_placed else f"for a fault in {place}: {report.summary}"


def exported(specimen, how):
    with tempfile.TemporaryDirectory() as folder:
        try:
            zoo.convert_checkpoint(specimen.module, Path(folder, "model.onnx"), **specimen.options, **how)
            return RIGHT
        except zoo.ZooError as error:
            try:
                _export_with_torch(specimen, Path(folder, "stock.onnx"))
            except Exception:
                return NOT_STOCK
            return str(error)


QUESTIONS = {"itself": against_itself, "copy": against_a_copy, "bf16": in_bf16, "fault": with_a_fault}
QUESTIONS["export"] = exported


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def _has_layers(module):
    """An attention that uses its children's weights without calling them is one layer."""
    return any(map(list, map(nn.Module.parameters, module.children()))) and not (
        isinstance(module, nn.MultiheadAttention) or hasattr(module, "parametrizations")
    )


def _layers_that_show(specimen):
    """Those that run and give more than zeros. With weights, if any has."""
    found = {}

    def note(name):
        def hook(layer, given, result):
            if any(leaf.nan_to_num(0, 0, 0).any() for leaf in tree_leaves(result) if _is_float(leaf)):
                found[name] = bool(list(layer.parameters()))

        return hook

    leaves = {name: layer for name, layer in specimen.module.named_modules() if not list(layer.children())}
    hooks = [layer.register_forward_hook(note(name)) for name, layer in leaves.items()]
    specimen.call()
    for hook in hooks:
        hook.remove()
    return [name for name in found if found[name]] or list(found)


def _export_with_torch(specimen, path):
    """It counts if ONNX Runtime takes the file."""
    import onnxruntime

    torch.onnx.export(specimen.module, specimen.args, path, kwargs=specimen.kwargs, dynamo=True, verbose=False)
    onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def answers(library, name, questions, how):
    """Yields each question with its answer, or only "built" with the reason why the stock code does not run."""
    torch.manual_seed(how["seed"])
    try:
        specimen = source(library).build(name)
        if any(leaf.isnan().any() for leaf in tree_leaves(specimen.call()) if _is_float(leaf)):
            raise ValueError("it gives NaN")
    except Exception as error:
        yield "built", f"{type(error).__name__}: {error}"[:200]
        return
    for question in questions:
        try:
            yield question, QUESTIONS[question](specimen, how)
        except Exception as error:
            yield question, f"{type(error).__name__}: {error}"


def serve(parent):
    """A process that has imported everything, and forks for each model."""
    import torch._dynamo  # noqa: F401

    import zoo.pipeline.convert.to_onnx
    import zoo.pipeline.validate.run  # noqa: F401

    warnings.simplefilter("ignore")
    logging.disable()
    while True:
        library, name, questions, _ = job = json.loads(parent.recv_bytes())
        source(library).names()
        row, started = {"library": library, "name": name, "seconds": {}}, time.monotonic()
        with Child(lambda to, job=job: [to.send_bytes(json.dumps(one).encode()) for one in answers(*job)]) as child:
            for question in questions:
                try:
                    question, answer = json.loads(child.receive(_SECONDS))
                except (Ended, TimeoutError) as error:
                    answer = f"{type(error).__name__}: {error}"
                row[question], row["seconds"][question] = answer[:400], round(time.monotonic() - started, 1)
                if question == "built" or answer.startswith(("Ended", "TimeoutError")):
                    break
                started = time.monotonic()
        parent.send_bytes(json.dumps(row).encode())


def rows_of(models, asked):
    waiting = iter(models)

    def work(_):
        rows = []
        with Child("census:serve", {"OMP_NUM_THREADS": "1", "PYTHONPATH": ":".join(sys.path)}) as worker:
            for library, name in waiting:
                how = {"seed": asked.seed, "device": asked.device}
                worker.send(json.dumps([library, name, asked.questions, how]).encode())
                rows.append(row := json.loads(worker.receive()))
                print(json.dumps(row), file=sys.stderr, flush=True)
        return rows

    with ThreadPoolExecutor(asked.jobs) as pool:
        return [row for rows in pool.map(work, range(asked.jobs)) for row in rows]


def counts(rows, questions):
    given = [row[one] for row in rows for one in questions if row.get(one, NOT_STOCK) != NOT_STOCK]
    return given.count(RIGHT), len(given)


def summarise(rows, questions):
    print(f"| Library | Run as stock | {' | '.join(questions)} |\n{'|---' * (len(questions) + 2)}|")
    for library in dict.fromkeys(row["library"] for row in rows):
        own = [row for row in rows if row["library"] == library]
        cells = [(sum("built" not in row for row in own), len(own)), *(counts(own, [one]) for one in questions)]
        print(f"| {library} | {' | '.join('{} of {}'.format(*cell) for cell in cells)} |")
    for row, question in ((row, one) for row in rows for one in questions):
        if row.get(question, RIGHT) not in (RIGHT, NOT_STOCK):
            print(f"{row['library']} {row['name']}, {question}: {row[question]}")
    verdicts, exports = counts(rows, [one for one in questions if one != "export"]), counts(rows, ["export"])
    return verdicts[0] >= LEAST_RIGHT * verdicts[1] and exports[0] >= LEAST_EXPORTED * exports[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", default=SOURCES, choices=SOURCES)
    parser.add_argument("--models", nargs="+", help="only these")
    parser.add_argument("--questions", nargs="+", default=list(QUESTIONS), choices=QUESTIONS)
    parser.add_argument("--sample", type=int, help="this many models, drawn with the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    asked = parser.parse_args()
    models = [(library, name) for library in asked.libraries for name in source(library).names()]
    models = [one for one in models if not asked.models or one[1] in asked.models]
    random.Random(asked.seed).shuffle(models)
    return int(not summarise(rows_of(models[: asked.sample], asked), asked.questions))


if __name__ == "__main__":
    sys.exit(main())
