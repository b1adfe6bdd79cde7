"""A few seeds of benchmarks/mutants.py."""

import pytest
from mutated import graphs, source


@pytest.mark.parametrize(("kind", "model"), [(source, "swin"), (source, "llama"), (graphs, "mobilenetv2")])
def test_an_edit_that_changes_the_model_fails_and_a_rewrite_passes(kind, model):
    changed = [row for seed in range(4, 10) if (row := kind.runs(model, seed, faulty=True))["changed"]]
    assert changed and [row["edit"] for row in changed if row["passed"]] == []
    honest = kind.runs(model, 0, faulty=False)
    assert honest["passed"], honest
