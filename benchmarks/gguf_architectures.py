"""Tiny random models through llama.cpp's own converter and quantizer. Each file must pass, and fail with a fault.

The fault is one matrix 10% high, drawn with the seed. A class counts if its F32 file passes: the others are listed,
since there llama.cpp refuses the converter's file or computes something else. It exits 1 on a wrong verdict.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir, suppress

import gguf
from strangers import llama_converter, of_llama_cpp

import zoo

TYPES = ("F32", "Q8_0", "F16", "Q4_0")


def in_type(path, kind):
    if kind != "F32":
        subprocess.run(["llama-quantize", path, f"{kind}.gguf", kind, "1"], check=True, capture_output=True)
    return path if kind == "F32" else f"{kind}.gguf"


def with_a_fault(path, seed):
    """The copy, and the block of the matrix."""
    tensors = gguf.GGUFReader(shutil.copy(path, "faulty.gguf"), "r+").tensors
    chosen = random.Random(seed).choice([one for one in tensors if "blk." in one.name and one.data.size >= 2048])
    chosen.data[...] *= 1.1
    return "faulty.gguf", chosen.name.partition("blk.")[2].split(".")[0]


def judged(name, path):
    """Random weights lose more by rounding than trained ones, so the floors are left out."""
    allowed = ("KL", "top-1 agreement", "signal to noise", "cosine")
    return zoo.validate_model(name, candidate=path, batch_size=2, allow=allowed)


def wrong_verdicts(name, seed, types=TYPES):
    faulty, block = with_a_fault(f"{name}.gguf", f"{name}{seed}")
    for kind in types:
        if not (report := judged(name, in_type(f"{name}.gguf", kind))).passed:
            yield f"{kind}: {report.summary}"
        if kind in TYPES[:2] and block not in str((report := judged(name, in_type(faulty, kind))).culprit).split("."):
            yield f"{kind} with a fault in block {block}: {report.summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    asked, built, right, wrong = parser.parse_args(), [], set(), 0
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in asked.models or of_llama_cpp.names():
            with suppress(Exception):
                of_llama_cpp.save(name, name, asked.seed)
                built.append(name)
        refused = llama_converter.convert(*built)
        for name in (name for name in built if name not in refused):
            if not (report := judged(name, f"{name}.gguf")).passed:
                print(f"{name} does not count. {report.summary.splitlines()[0][:200]}", flush=True)
            elif subprocess.run(["llama-quantize", f"{name}.gguf", "a.gguf", "Q8_0"], capture_output=True).returncode:
                print(f"{name} does not count. Its F32 file passes, and llama-quantize does not take it.", flush=True)
            elif verdicts := list(wrong_verdicts(name, asked.seed)):
                wrong += 1
                print(f"{name}: WRONG", *verdicts, sep="\n  ", flush=True)
            else:
                right.add((gguf.GGUFReader(f"{name}.gguf").fields["general.architecture"].contents(), name))
                print(f"{name}: right", flush=True)
    print(f"{len(built)} built, {len(built) - len(refused)} converted, {len(right)} right and {wrong} wrong.")
    print(f"The right ones are {len(dict(right))} of llama.cpp's architectures.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
