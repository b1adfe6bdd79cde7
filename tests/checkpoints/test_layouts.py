"""Seeded property tests of checkpoints that many ranks wrote, and what a missing file does to them."""

import json
import shutil
import tempfile
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import MODERN, assert_same_state
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import zoo
from zoo.checkpoints.layouts import pieces

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3)


def counting(shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


@st.composite
def cut_tensors(draw):
    """A tensor, and the boxes of a grid over it by their offsets, in any order."""
    whole = counting(draw(SHAPES))
    edges = [sorted({0, size} | draw(st.sets(st.integers(0, size), max_size=2))) for size in whole.shape]
    boxes = draw(st.permutations(list(product(*map(pairwise, edges)))))
    return whole, {
        tuple(start for start, _ in box): whole[tuple(slice(*ends) for ends in box)].clone() for box in boxes
    }


class InBoxes(dcp.DefaultSavePlanner):
    """Lets torch's own writer save what several ranks would hold."""

    def __init__(self, whole, boxes):
        super().__init__()
        self.whole, self.boxes = whole, boxes

    def create_local_plan(self):
        def item(offsets, box):
            chunk = ChunkStorageMetadata(torch.Size(offsets), box.shape)
            data = TensorWriteData(chunk, TensorProperties(box.dtype), self.whole.shape)
            return WriteItem(MetadataIndex("fc.weight", offsets), WriteItemType.SHARD, tensor_data=data)

        return SavePlan([item(*box) for box in self.boxes.items()], planner_data={})

    def resolve_data(self, item):
        return self.boxes[tuple(item.index.offset)]


@given(cut_tensors(), st.booleans(), st.sampled_from([4, 40, 1 << 20]))
def test_distributed_chunks_on_any_grid(cut, one_file, batch_bytes):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_BATCH_BYTES", batch_bytes)
        writer = dcp.FileSystemWriter(folder, single_file_per_rank=one_file, sync_files=False)
        dcp.save({}, storage_writer=writer, planner=InBoxes(*cut), no_dist=True)
        assert_same_state(zoo.load_checkpoint(folder), {"fc.weight": cut[0]})
        (lost := max(Path(folder).glob("*.distcp"))).unlink()
        with pytest.raises(zoo.BadInput, match=lost.name):
            zoo.open_checkpoint(folder)


@given(cut_tensors().filter(lambda cut: len(cut[1]) > 1))
def test_distributed_safetensors_on_any_grid(cut):
    with tempfile.TemporaryDirectory() as folder:
        for rank, (offsets, box) in enumerate(cut[1].items(), 1):
            metadata = {"DCP_SHARDING_INFO": json.dumps({"fc.weight": {"saved_offsets": offsets}})}
            save_file({"fc.weight": box}, Path(folder, f"shard-{rank:05}-model-00001-of-00001.safetensors"), metadata)
        assert_same_state(zoo.load_checkpoint(folder), {"fc.weight": cut[0]})
        min(Path(folder).iterdir()).unlink()
        with pytest.raises(zoo.BadInput, match="shard-00001-model"):
            zoo.open_checkpoint(folder)


def shares(flat, ranks, multiple=1):
    return torch.nn.functional.pad(flat, (0, -len(flat) % (ranks * multiple)), value=-1).chunk(ranks)


@given(
    st.lists(st.lists(SHAPES, min_size=1, max_size=3), min_size=1, max_size=2), st.integers(1, 12), st.integers(1, 3)
)
def test_zero_with_any_ranks_groups_and_padding(shapes, ranks, stage):
    groups = [
        {f"g{number}.{at}.weight": counting(shape, 1000 * (3 * number + at)) for at, shape in enumerate(group)}
        for number, group in enumerate(shapes)
    ]
    state = {name: tensor for group in groups for name, tensor in group.items()}
    if stage == 3:
        cut = [[shares(tensor.ravel(), ranks) for tensor in group.values()] for group in groups]
        flats = [[torch.cat([parts[rank] for parts in group]) for group in cut] for rank in range(ranks)]
    else:
        cut = [shares(torch.cat([tensor.ravel() for tensor in group.values()]), ranks, 2) for group in groups]
        flats = [[group[rank].clone() for group in cut] for rank in range(ranks)]
    model = {
        "module": {name: torch.zeros(0) if stage == 3 else tensor.bfloat16() for name, tensor in state.items()},
        "param_shapes": [{name: tensor.shape for name, tensor in group.items()} for group in groups],
    }
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model, Path(folder, "zero_pp_rank_0_" * (stage == 3) + "mp_rank_00_model_states.pt"))
        for rank, flat in enumerate(flats):
            last = Path(folder, f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            torch.save({"optimizer_state_dict": {"zero_stage": stage, "partition_count": ranks, key: flat}}, last)
        assert_same_state(zoo.load_checkpoint(folder), state)
        if ranks > 1:
            last.unlink()
            with pytest.raises(zoo.BadInput, match=last.name):
                zoo.open_checkpoint(folder)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch can't load the sample to change it")
@pytest.mark.parametrize(("name", "status"), [("norm.running_mean", 0), ("experts.weight", 2)])
def test_plain_tensors_in_which_the_ranks_differ(name, status, cli):
    Path("ranks").mkdir()
    for rank, path in enumerate(sorted((MODERN / "dtensor_ranks" / "actor").iterdir())):
        torch.save(
            torch.load(path, weights_only=False) | {name: torch.full((4,), float(rank))}, Path("ranks", path.name)
        )
    done = cli("convert", "ranks", "out.safetensors")
    assert done.status == status and name in done.err


@pytest.mark.parametrize(
    ("source", "lost", "named"),
    [
        ("dcp_2ranks/step-1", ".metadata", ".metadata"),
        ("dcp_safetensors/sharded", "shard-00002-*", "shard-00002"),
        ("dtensor_ranks/actor", "*rank_0.pt", "model_world_size_2_rank_0.pt"),
        ("zero3/checkpoint", "*/*rank_0_*model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("gguf_split", "*00001-of-*", "tiny-00001-of-00002.gguf"),
        ("keras_shards/model", "*00002*", "model_00002.weights.h5"),
        ("variant_only/model", "*00002-of-*", "model.fp16-00002-of-00002.safetensors"),
        ("diffusers/pipeline", "unet/*.safetensors", "unet"),
        ("torch_unzipped/archive", "data/3", "data/3"),
    ],
)
def test_a_missing_file_is_refused_by_name(source, lost, named, cli):
    shutil.copytree(MODERN / source, "copy", ignore=shutil.ignore_patterns("expected*"))
    next(Path("copy").glob(lost)).unlink()
    done = cli("convert", "copy", "out.safetensors")
    assert done.status == 2 and named in done.err


@pytest.mark.parametrize(
    "source",
    [
        *("dcp_2ranks/step-1", "dcp_safetensors/sharded", "dtensor_ranks/actor", "zero2/checkpoint", "awq/model"),
        *("diffusers/pipeline", "torch_unzipped/archive", "keras_shards/model", "variant_only/model"),
    ],
)
@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_litter_and_an_archive_around_a_folder_change_nothing(source, archive, cli):
    shutil.copytree(MODERN / source, "download/model")
    for path in [path for path in Path("download").rglob("*") if path.is_file()]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        path.with_name("README.md").write_text("notes")
    copy = shutil.make_archive("packed", archive, "download") if archive else "download/model"
    done = cli("diff", MODERN / source, copy, "--atol", 0)
    assert done.status == 0, done.out + done.err


@pytest.mark.parametrize(
    "source", ["gptq/model", "fp8_block/model", "lora/adapter", "zero2/checkpoint", "dcp_safetensors/sharded"]
)
def test_names_in_upper_case_change_nothing(source):
    shutil.copytree(MODERN / source, "copy")
    for path in [path for path in Path("copy").rglob("*") if path.is_file()]:
        path.rename(path.with_name(path.name.upper()))
    options = {"base": MODERN / "lora" / "base"} if "lora" in source else {"dtype": "fp32"}
    zoo.convert_checkpoint(MODERN / source, "a.pt", **options)
    zoo.convert_checkpoint("copy", "b.pt", **options)
    assert_same_state(zoo.load_checkpoint("b.pt"), zoo.load_checkpoint("a.pt"))
