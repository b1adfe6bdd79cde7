"""A few seeds of benchmarks/mutants.py."""

import pytest
from mutated import folders, graphs, source


@pytest.mark.parametrize(("kind", "model"), [(source, "swin"), (source, "llama"), (graphs, "mobilenetv2")])
def test_an_edit_that_changes_the_model_fails_and_a_rewrite_passes(kind, model):
    changed = [row for seed in range(4, 10) if (row := kind.runs(model, seed, faulty=True))["changed"]]
    assert changed and [row["edit"] for row in changed if row["passed"]] == []
    honest = kind.runs(model, 0, faulty=False)
    assert honest["passed"], honest


@pytest.mark.parametrize(
    ("kind", "model", "seed"), [(source, "gpt2", 5012), (folders, "gemma2", 5022), (folders, "sentence-mpnet", 5001)]
)
def test_positions_from_the_cache_a_special_token_and_a_version(kind, model, seed):
    row = kind.runs(model, seed, faulty=True)
    assert row["changed"] and not row["passed"], row
