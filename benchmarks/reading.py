"""Merging a distributed checkpoint and decoding 4-bit weights, beside their libraries. Whole processes. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ZOO, measure

ROWS, COLUMNS = 8192, 4096
# Two real ranks, with half of the tensors cut along their columns, as tensor parallelism does.
MAKE_DISTRIBUTED = f"""
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
folder, count, rank = sys.argv[1], -(-int(sys.argv[2]) // {4 * ROWS * COLUMNS}), int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{{folder}}.meeting", rank=rank, world_size=2)
mesh, shards = DeviceMesh("cpu", [0, 1]), [torch.randn({ROWS // 2}, {COLUMNS}), torch.randn({ROWS}, {COLUMNS // 2})]
state = {{f"layer{{at}}.weight": DTensor.from_local(shards[at % 2], mesh, [Shard(at % 2)]) for at in range(count)}}
dcp.save(state, checkpoint_id=folder)
dist.destroy_process_group()
if not rank:
    os.wait()
"""
STOCK_MERGE = """
import os, sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(*sys.argv[1:])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
# The package can't quantize to Q4_K. Both types start a block with float16 scales, and any other bytes are valid.
MAKE_GGUF = f"""
import sys, gguf, numpy as np
kind = gguf.GGMLQuantizationType[sys.argv[3]]
length, size = gguf.GGML_QUANT_SIZES[kind]
blocks = np.random.default_rng(0).integers(0, 256, ({ROWS * COLUMNS} // length, size), np.uint8)
blocks[:, :4] = np.full(2, 1e-3, np.float16).view(np.uint8)
writer = gguf.GGUFWriter(sys.argv[1], "llama")
for at in range(-(-int(sys.argv[2]) // blocks.nbytes)):
    writer.add_tensor(f"layer{{at}}.weight", blocks.reshape({ROWS}, -1), raw_dtype=kind)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
"""
STOCK_DECODE = """
import sys, gguf
for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    gguf.dequantize(tensor.data, tensor.tensor_type)
"""
STOCK_TO_HALF = """
import os, sys, gguf
with open(sys.argv[2], "wb") as file:
    for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
        gguf.dequantize(tensor.data, tensor.tensor_type).astype("float16").tofile(file)
    os.fsync(file.fileno())
"""
MAKE_PACKED = f"""
import json, os, sys, numpy as np
from safetensors.numpy import save_file
folder, method, random = sys.argv[1], sys.argv[3], np.random.default_rng(0)
words = lambda *shape: random.integers(-2**31, 2**31, shape, np.int32)
layer = {{
    "qweight": words({COLUMNS // 8}, {ROWS}) if method == "gptq" else words({COLUMNS}, {ROWS // 8}),
    "qzeros": words({COLUMNS // 128}, {ROWS // 8}),
    "scales": np.full(({COLUMNS // 128}, {ROWS}), 1e-3, np.float16),
}}
count = -(-int(sys.argv[2]) // sum(part.nbytes for part in layer.values()))
os.mkdir(folder)
state = {{f"layer{{at}}.{{name}}": layer[name] for at in range(count) for name in layer}}
save_file(state, f"{{folder}}/model.safetensors")
with open(f"{{folder}}/config.json", "w") as file:
    scheme = {{"quant_method": method, "bits": 4, "group_size": 128, "meta": {{"quantizer": "gptqmodel:2.2.0"}}}}
    json.dump({{"quantization_config": scheme}}, file)
"""
ZOO_DECODE = """
import sys, zoo
from zoo.converters.weights.cast import dequantize
with zoo.open_checkpoint(sys.argv[1]) as checkpoint:
    for tensor in dequantize(checkpoint).values():
        for chunk in tensor.stream():
            pass
"""


def python(program, *arguments):
    return [sys.executable, "-c", program, *map(str, arguments)]


def merging(source, dest, size):
    subprocess.run(python(MAKE_DISTRIBUTED, source, size), check=True)
    yield (
        "to a .pt file",
        {"stock": python(STOCK_MERGE, source, dest), "zoo": [*ZOO, "convert", source, dest, "--to", "torch"]},
    )


def decoding_gguf(source, dest, size, kind):
    subprocess.run(python(MAKE_GGUF, source, size, kind), check=True)
    yield "decode", {"stock": python(STOCK_DECODE, source), "zoo": python(ZOO_DECODE, source)}
    to_half = [*ZOO, "convert", source, dest, "--to", "safetensors", "--dtype", "fp16"]
    yield "to an fp16 file", {"stock": python(STOCK_TO_HALF, source, dest), "zoo": to_half}


def decoding_packed(source, dest, size, method):
    subprocess.run(python(MAKE_PACKED, source, size, method), check=True)
    yield "decode", {"zoo": python(ZOO_DECODE, source)}


CASES = {
    "distributed": (merging,),
    "Q4_0": (decoding_gguf, "Q4_0"),
    "Q4_K": (decoding_gguf, "Q4_K"),
    "GPTQ": (decoding_packed, "gptq"),
    "AWQ": (decoding_packed, "awq"),
}


def compare(case, folder, size, rounds):
    jobs, *settings = CASES[case]
    dest = folder / "dest"

    def clear():
        dest.unlink(missing_ok=True)
        os.sync()

    for job, commands in jobs(folder / "source", dest, size, *settings):
        costs = measure(commands, rounds, clear)
        print(f"| {case} | {job} | {costs.get('stock', 'not run')} | {costs['zoo']} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--gigabytes", type=float, default=2, help="of each source")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs five times the source's size")
    asked = parser.parse_args()
    print("| Source | Job | Stock | zoo |\n|---|---|---|---|")
    for case in asked.cases:
        with tempfile.TemporaryDirectory(dir=asked.folder) as folder:
            compare(case, Path(folder).resolve(), int(asked.gigabytes * 1e9), asked.rounds)


if __name__ == "__main__":
    main()
