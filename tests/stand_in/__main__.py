"""Runs Python on the stand-in: python tests/stand_in [OPTIONS] -m zoo validate mlp --random-weights --device gpu

scripts/gpu-check runs here too, with `--size 64`. Its step executor-compile fails, since Inductor asks for the driver,
and executor-onnxruntime is reported as not run.
"""

import argparse
import os
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from stand_in import Card, child_environment

parser = argparse.ArgumentParser(prog="stand_in", description=__doc__, allow_abbrev=False)
parser.add_argument("--winograd", action="store_true", help="cuDNN picks Winograd's algorithm where it can")
parser.add_argument("--busy", action="store_true", help="another process holds the card")
parser.add_argument("--cudnn-mismatch", action="store_true", help="cuDNN is older than torch needs")
parser.add_argument("--unsupported", action="store_true", help="torch has no kernels for the card")
parser.add_argument("--accumulators", type=int, default=1, metavar="N", help="in which a long product is summed")
parser.add_argument("--memory", type=int, metavar="BYTES", help="of the card")
parser.add_argument("--count", type=int, default=1, help="of cards")

words, at = sys.argv[1:], 0
while at < len(words) and (words[at].startswith("--") or words[at] == "-h"):
    at += 2 if words[at] in ("--memory", "--count", "--accumulators") else 1
card = Card(**vars(parser.parse_args(words[:at])))
if not words[at:]:
    parser.error("give a script, or -m and a module")
os.execve(sys.executable, [sys.executable, *words[at:]], os.environ | child_environment(card))
