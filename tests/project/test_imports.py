"""`lint-imports` holds the layers. These are the rules that it can't state."""

from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def graph():
    """With the imports inside functions, and those only for type checking."""
    return grimp.build_graph("zoo", include_external_packages=True, cache_dir=None)


def test_no_module_imports_itself_by_any_way(graph):
    assert {"zoo.checkpoints.reading", "zoo.converters.onnx", "zoo.validate.engine.run"} <= graph.modules
    TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()


def test_the_source_folders_are_imported_only_inside_zoo(graph):
    """From a checkout both names work, and would give two copies of each class."""
    assert not graph.modules & {"checkpoints", "converters", "validate"}
