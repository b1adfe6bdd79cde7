"""`--repro DIR`: a script and its tensors, which show a culprit's difference with nothing but torch."""

import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from textwrap import indent

import torch

from zoo.checkpoints.io import atomic
from zoo.errors import BadInput, blaming
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.backends.module.executors.table import runtime_of
from zoo.validate.backends.module.parts import shrinking
from zoo.validate.backends.module.parts.excerpt import Excerpt
from zoo.validate.backends.module.parts.recording import Program, program_of
from zoo.validate.core.runtime import Setup
from zoo.validate.devices import accelerators, flags

SCRIPT, TENSORS = FILES = "repro.py", "repro.pt"
FIRST_LINE = "# Runs one block two ways, and exits 1 if the results differ by more than rounding. It needs only torch."
_TEXT = """{first_line}
import os
import sys
from pathlib import Path

import torch

aten = torch.ops.aten
BLOCK, RESULT, LIMIT = {block!a}, {result!a}, {limit!r}
SEEN_WITH = {seen_with!a}


def expected(t):
    # on the CPU, in float64
{expected}


def actual(t):
{actual}


def main():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {tf32}
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = {reproducible}, {fastest}
    tensors = torch.load(Path(__file__).with_name({tensors!r}), weights_only=True)
    torch.manual_seed({seed})
    wanted = expected(tensors["expected"])
    torch.manual_seed({seed})
    found = {run}(tensors["actual"])
    if found is None or wanted is None or found.shape != wanted.shape:
        shapes = [getattr(side, "shape", "missing") for side in (found, wanted)]
        print(f"{{RESULT!a}} of {{BLOCK!a}} is {{shapes[0]}}, and not {{shapes[1]}}")
        return 1
    found, wanted = found.cpu().double(), wanted.double()
    difference = (found - wanted).where(found != wanted, 0).abs()
    sizes = wanted.nan_to_num(0, 0, 0).abs()
    error = float(torch.stack([difference.norm() / sizes.norm(), difference.max() / sizes.max()]).max())
    print(f"{{RESULT!a}} of {{BLOCK!a}}: relative error {{error:.1e}}, where rounding explains {{LIMIT:.0e}}")
    print(f"torch {{torch.__version__}} here; first seen with {{SEEN_WITH}}")
    return int(bool(difference.any()) and not error <= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
"""


def write(
    folder: Path, reference: EagerRuntime, setup: Setup, candidate: EagerRuntime, its_setup: Setup, scope: str
) -> list[Path]:
    """Raises BadInput if no script shows the difference. It has run before it gets its name."""
    if not (found := shrinking.smallest(reference, setup, candidate, its_setup, scope)):
        raise BadInput("no block shows the difference by itself, in one call")
    (block, excerpt), machine = found, accelerators.environment(candidate.device)
    errors = shrinking.failing(excerpt, candidate)
    result = min(errors, key=lambda name: (name.startswith(("gradient", "buffer")), -errors[name]))
    with blaming("its operators can't be written down"):
        ours, theirs = _programs(excerpt, candidate, result)
    text = _TEXT.format(
        first_line=FIRST_LINE,
        block=block or "the model",
        result=result,
        limit=shrinking.limit_of(result, candidate),
        seen_with=", ".join(
            f"{key} {machine[key]}" for key in ("torch", "cpu", "gpu", "driver", "cudnn") if key in machine
        ),
        expected=indent("\n".join(ours.lines), "    "),
        actual=indent("\n".join(theirs.lines), "    "),
        tf32=candidate.precision == "tf32",
        reproducible=candidate.algorithms == "reproducible",
        fastest=candidate.algorithms != "reproducible",
        tensors=TENSORS,
        seed=setup.seed,
        run="torch.compile(actual)" if candidate.executor == "compile" else "actual",
    )
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.staging(folder / SCRIPT) as staged:
        (staged / SCRIPT).write_text(text, encoding="ascii")
        torch.save({"expected": ours.tensors, "actual": theirs.tensors}, staged / TENSORS)
        if not _shows_it(staged / SCRIPT, candidate):
            raise BadInput("the block's operators don't show the difference when a script runs them")
        for name in (TENSORS, SCRIPT):
            atomic.publish(staged / name, folder / name)
    return [folder / SCRIPT, folder / TENSORS]


def _programs(excerpt: Excerpt, candidate: EagerRuntime, result: str) -> tuple[Program, Program]:
    its_setup, setup = excerpt.setups
    exact, theirs = EagerRuntime(excerpt.ours.module, dtype=torch.float64), candidate.of_a_part(excerpt.theirs.module)
    if candidate.executor == "compile":  # The script compiles what the tracer sees.
        theirs = runtime_of("export")(
            theirs.module, theirs.device, theirs.precision, theirs.algorithms, dtype=theirs.dtype
        )
    outputs = list(exact.run(setup).outputs)
    return program_of(exact, setup, result, outputs, dict), program_of(
        theirs, its_setup, result, outputs, excerpt.as_ours
    )


def _shows_it(script: Path, candidate: EagerRuntime) -> bool:
    with (
        blaming("the script does not run"),
        flags.arithmetic(candidate.device, candidate.precision, candidate.algorithms),
        accelerators.seeded(candidate.device, 0),
        redirect_stdout(io.StringIO()),
    ):
        return bool(runpy.run_path(str(script))["main"]())
