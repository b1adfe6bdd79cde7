"""Which outputs count, and how those with other names are paired."""

import pytest
import repos
import torch
import transformers
from support import check, failed, unchecked
from torch import nn

import zoo


class Port(nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, **inputs):
        return self.change(self.model(**inputs))


def judged(name, change, **options):
    repos.saved(name)
    return zoo.validate_model("repo", candidate=Port(zoo.load_model("repo"), change), device="cpu", **options)


def test_an_encoder_without_its_pooler_passes_training_too():
    repos.saved("bert")
    port = transformers.BertModel.from_pretrained("repo", add_pooling_layer=False)
    report = zoo.validate_model("repo", candidate=port, device="cpu")
    assert report.passed and check(report, "training.gradients").compared, report.summary
    assert unchecked(report)["inference outputs"] == "pooler_output"
    assert not zoo.validate_model("repo", candidate=port, device="cpu", strict=True).passed
    assert "inference.outputs" in failed(
        zoo.validate_model("repo", candidate=port, device="cpu", output="pooler_output")
    )


def test_an_output_that_counts_may_not_be_missing():
    assert "inference.outputs" in failed(judged("bert", lambda out: {"pooler_output": out.pooler_output}))
    assert "inference.outputs" in failed(judged("detr", lambda out: {"logits": out.logits}, checks="inference"))


def test_any_other_output_that_is_there_is_judged_unless_output_leaves_it_out():
    def wrong_pooler(out):
        return {"last_hidden_state": out.last_hidden_state, "pooler_output": out.pooler_output * 1.01}

    assert check(judged("bert", wrong_pooler), "inference.outputs").failures == ["pooler_output"]
    report = judged("bert", wrong_pooler, output=["last_hidden_state"])
    assert report.passed and unchecked(report)["training outputs"] == "pooler_output"


def test_an_unknown_output_is_refused(cli):
    done = cli("validate", repos.saved("bert"), "--output", "logits")
    assert done.status == 2 and "last_hidden_state, pooler_output" in done.err


@pytest.mark.parametrize("scale", [1, 1.01])
def test_other_names_are_paired_by_their_shapes(scale):
    report = judged("detr", lambda out: {"boxes": out.pred_boxes * scale, "scores": out.logits}, checks="inference")
    assert report.passed == (scale == 1) and any("boxes as pred_boxes" in note for note in report.notes)


def test_a_shape_that_two_outputs_have_is_not_guessed():
    def pooled(out):
        return {"vector": out.last_hidden_state.mean(1)}

    inputs = {"input_ids": torch.randint(300, (3, 7), generator=torch.Generator().manual_seed(0))}
    options = {"task": "embed", "inputs": inputs, "checks": "inference"}
    report = judged("bert", pooled, **options)
    assert not report.passed and "--output" in report.summary
    report = judged("bert", pooled, output="sentence_embedding", **options)
    assert [row.name for row in report.failed_checks] == ["varied inputs"]  # Its mean counts the padding.
    assert not judged("bert", pooled, output="pooler_output", **options).passed


def test_a_saved_run_of_a_port_that_lacks_an_output():
    made = judged("bert", lambda out: {"last_hidden_state": out.last_hidden_state}, save_run="a.run")
    again = zoo.validate_model("repo", run="a.run")
    assert made.passed and again.passed, again.summary
