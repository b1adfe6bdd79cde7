"""The exporter's optimizer tries every rule on every node, and for one rule it indexes the whole graph each time."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest import mock

import onnx_ir
from onnxscript.rewriter import RewriteRule


def skipping_other_operators() -> AbstractContextManager[Any]:
    """A rule is tried only on the operator that its pattern ends in. The graph is the same, in linear time."""
    try_rewrite = RewriteRule.try_rewrite

    @cache
    def last_operator(rule: Any) -> str | None:
        ends = rule._target_pattern.output_nodes
        return identifier[1] if ends and (identifier := ends[0].op_identifier()) else None

    def if_it_can_match(rule: Any, model: Any, graph: Any, node: onnx_ir.Node, **how: Any) -> Any:
        return try_rewrite(rule, model, graph, node, **how) if last_operator(rule) in (None, node.op_type) else None

    return mock.patch.object(RewriteRule, "try_rewrite", if_it_can_match)
