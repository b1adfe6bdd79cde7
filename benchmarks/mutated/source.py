"""One random edit to a library's own source, on a line that runs. The model's answers say whether it changed."""

import ast
import copy
import inspect
import random
import sys
import types
from functools import cache

import torch

from mutated import networks
from mutated.judging import verdict

MODELS, DEVELOPED_ON = networks.MODELS, networks.DEVELOPED_ON
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.FloorDiv: ast.Mult}
OPERATORS |= {ast.Pow: ast.Mult, ast.Mod: ast.FloorDiv, ast.And: ast.Or, ast.Or: ast.And}
COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq}
COMPARISONS |= {ast.Is: ast.IsNot, ast.IsNot: ast.Is}
NAMES = {"ReLU": "SiLU", "ReLU6": "ReLU", "SiLU": "Hardswish", "GELU": "SiLU", "Tanh": "Softsign", "relu": "leaky_relu"}
NAMES |= {
    "cos": "sin",
    "sin": "cos",
    "mean": "amax",
    "rsqrt": "sqrt",
    "MaxPool2d": "AvgPool2d",
    "Sigmoid": "Hardsigmoid",
}


def answers(model, batches):
    """In eval mode, then with a cache, then a training step with the same random draws."""
    with torch.no_grad():
        seen = [networks.attempt(networks.output_of, model.eval(), batch) for batch in batches]
        if hasattr(model, "generate"):
            seen.append(networks.attempt(next_token, model, batches[0]["input_ids"]))
    return seen + [networks.attempt(gradients, model, batch) for batch in (batches[0], batches[3])]


def next_token(model, ids):
    return model(ids[:, -1:], past_key_values=model(ids[:, :-1], use_cache=True).past_key_values).logits


def gradients(model, batch):
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    output = networks.output_of(model.train(), batch)
    (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum().backward()
    return torch.cat([(held * 0 if held.grad is None else held.grad).detach().flatten() for held in model.parameters()])


@cache
def original(name):
    """What it answers, and the lines inside functions that run when it is built and used."""
    network, lines = networks.network(name), set()

    def trace(frame, event, _):
        if frame.f_code.co_filename == network.source.__file__:
            lines.add(frame.f_lineno if event == "line" else 0)
            return trace

    sys.settrace(trace)
    try:
        network.build(network.source)
        return answers(network.model, network.batches), lines
    finally:
        sys.settrace(None)


def changed_node(node, variables, chance):
    """One slip that a porter could make here, if there is any."""
    node, ways = copy.deepcopy(node), []
    match node:
        case ast.BinOp() | ast.AugAssign() | ast.BoolOp() if type(node.op) in OPERATORS:
            node.op = OPERATORS[type(node.op)]()
            ways = [node, *([node.left, node.right] if isinstance(node, ast.BinOp) else [])]
        case ast.Compare(ops=[op]) if type(op) in COMPARISONS:
            ways = [ast.Compare(node.left, [COMPARISONS[type(op)]()], node.comparators)]
        case ast.Constant(value=bool(value)):
            ways = [ast.Constant(not value)]
        case ast.Constant(value=int(value)):
            ways = [ast.Constant(value + 1), ast.Constant(value - 1)]
        case ast.Constant(value=float(value)):
            ways = [ast.Constant(value * factor or 0.1) for factor in (0.5, 2, 10)]
        case ast.UnaryOp():
            ways = [node.operand]
        case ast.If() | ast.IfExp():
            node.test = ast.UnaryOp(ast.Not(), node.test)
            ways = [node]
        case ast.Attribute(attr=name) if name in NAMES:
            ways = [ast.Attribute(node.value, NAMES[name], node.ctx)]
        case ast.Name(id=name, ctx=ast.Load()) if name in variables:
            ways = [ast.Name(other, ast.Load()) for other in sorted(variables - {name})]
        case ast.Call():
            ways = [*node.args[:1], *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
            ways += [
                ast.Call(node.func, node.args, [k for k in node.keywords if k is not one]) for one in node.keywords
            ]
        case ast.Assign() | ast.Expr():
            ways = [ast.Pass()]
    return chance.choice(ways) if ways else None


def same_node(node, variables, chance):
    """The same mathematics in other words, which may round differently."""
    match node:
        case ast.BinOp(op=ast.Add() | ast.Mult()):
            return ast.BinOp(node.right, node.op, node.left)
        case ast.Assign(value=ast.Call() | ast.BinOp()) | ast.Return(value=ast.Call() | ast.Name()):
            node = copy.copy(node)
            node.value = ast.Call(ast.Name(chance.choice(list(REWRITES)), ast.Load()), [node.value], [])
            return node
    return None


def of_floats(function):
    return lambda held: function(held) if type(held) is torch.Tensor and held.is_floating_point() else held


REWRITES = {
    "cloned": of_floats(torch.clone),
    "made_contiguous": of_floats(torch.Tensor.contiguous),
    "scaled_and_back": of_floats(lambda held: held / 3 * 3),
}


def edited(network, lines, edit, chance):
    tree = ast.parse(inspect.getsource(network.source))
    places = [
        (function, parent, node)
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for parent in ast.walk(function)
        for node in ast.iter_child_nodes(parent)
        if getattr(node, "lineno", None) in lines
    ]
    while True:
        function, parent, node = chance.choice(places)
        stored = [one for one in ast.walk(function) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]
        if new := edit(node, {one.id for one in stored if one.lineno < node.lineno}, chance):
            break
    for field, held in ast.iter_fields(parent):
        swapped = [new if one is node else one for one in held] if isinstance(held, list) else held
        setattr(parent, field, new if held is node else swapped)
    before, after = (ast.unparse(ast.fix_missing_locations(one)).splitlines()[0][:70] for one in (node, new))
    return ast.fix_missing_locations(
        tree
    ), f"{function.name}, line {node.lineno}:{node.col_offset}: {before} -> {after}"


def built(network, tree):
    library = network.source
    module = sys.modules[f"{library.__name__}_port"] = types.ModuleType(f"{library.__name__}_port")
    vars(module).update(REWRITES, __package__=library.__package__, __file__=library.__file__)
    for node in tree.body:  # These only write docstrings, slowly, or refuse a second model of a name.
        for one in ast.walk(node):
            if kept := getattr(one, "decorator_list", None):
                kept[:] = [d for d in kept if not ast.unparse(d).startswith(("auto_docstring", "register_model"))]
    exec(compile(tree, "port.py", "exec"), vars(module))
    port = network.build(module)
    port.load_state_dict(network.model.state_dict())
    return copy.deepcopy(port.eval())


def runs(model_name, seed, faulty):
    """An edit after which the weights don't load, or the first batch raises, is drawn again: anyone would see it."""
    network, (wanted, lines) = networks.network(model_name), original(model_name)
    chance = random.Random(f"{model_name} {seed} {faulty}")
    while True:
        tree, edit = edited(network, lines, changed_node if faulty else same_node, chance)
        if isinstance(port := networks.attempt(built, network, tree), Exception):
            continue
        found = answers(port, network.batches)
        changed = networks.differ(found, wanted)
        if isinstance(found[0], torch.Tensor) and (faulty or not changed):
            break
    seen = {"edit": edit, "changed": changed, "tolerance": networks.tolerance_needed(found[0], wanted[0])}
    return seen | verdict(network.reference, built(network, tree), inputs=network.inputs)
