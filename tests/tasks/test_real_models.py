import huggingface_hub
import pytest
from support import check, unchecked

import zoo
from zoo.models.records import HubFile
from zoo.models.registry import REGISTRY

pytestmark = [pytest.mark.hub, pytest.mark.slow]
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("hf:openai/whisper-tiny", "transcribe"),
        ("hf:facebook/wav2vec2-base-960h", "transcribe"),
        ("hf:google-t5/t5-small", "translate"),
        ("hf:facebook/detr-resnet-50", "detect"),
        ("hf:facebook/dinov2-small", "embed"),
        (MINILM, "embed"),
        ("smollm2_135m", "generate"),
    ],
)
def test_no_option_is_needed(model, task):
    report = zoo.validate_model(model, device="cpu")
    assert report.passed and report.task == task and check(report, "training.gradients").compared, report.summary


@pytest.mark.parametrize("model", [name for name, record in REGISTRY.items() if isinstance(record.weights, HubFile)])
def test_the_shipped_record_is_for_the_default_batch(model):
    report = zoo.validate_model(model, device="cpu", checks="inference", probe="none")
    assert report.passed and report.tolerances == "recorded", report.tolerances_detail


@pytest.mark.parametrize("name", ["model.onnx", "model_quantized.onnx"])
def test_someone_elses_minilm(name):
    graph = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")
    report = zoo.validate_model(MINILM, candidate=graph, device="cpu")
    assert report.passed and unchecked(report)["inference outputs"] == "pooler_output", report.summary


def test_someone_elses_whisper():
    """Its graphs are right. Its generation config is older than the model's, and changes timestamps and prompts."""
    folder = huggingface_hub.snapshot_download("Xenova/whisper-tiny")
    report = zoo.validate_model("whisper_tiny", candidate=folder, device="cpu")
    (failed,) = report.failed_checks
    assert {name.rpartition(" ")[2] for name in failed.failures} == {"max_initial_timestamp_index", "prev_sot_token_id"}
    assert failed.name == "generation config" and check(report, "inference.cached decoding").compared


@pytest.mark.parametrize("mode", ["int8-weights", "int8-dynamic", "int8-static"])
def test_minilm_in_int8(mode):
    result = zoo.convert_checkpoint(MINILM, "a.onnx", quantize=mode, min_cosine=0.995)
    assert result.bytes <= 24e6


@pytest.mark.parametrize("model", ["whisper_tiny", "t5_small", "smollm2_135m"])
def test_graphs_for_generation(model):
    checks = zoo.convert_checkpoint(model, "out/", kv_cache=True).checks
    assert any(line.startswith("cached decoding: off by") for line in checks), checks
