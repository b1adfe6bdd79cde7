"""One random edit to a JSON file of a model folder, or an honest rewrite. The libraries say what changed."""

import contextlib
import json
import math
import random
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
import transformers

import zoo
from mutated import folder_models

MODELS = tuple(folder_models.KINDS)
DEVELOPED_ON = MODELS[:6]
WORDS = {"gelu": "relu", "silu": "gelu", "relu": "gelu", "left": "right", "right": "left", "cls": "mean", "mean": "max"}
WORDS |= {"cosine": "dot", "float32": "bfloat16", "full_attention": "sliding_attention"}


@cache
def original(name):
    """The folder, what it answers, and what keeps it until the process ends."""
    home = tempfile.TemporaryDirectory(prefix="zoo-mutants-")
    with contextlib.chdir(home.name):
        folder_models.write(name, folder := Path(home.name, "model"))
    return folder, folder_models.answers(name, folder), home


def another(value, siblings, chance):
    if isinstance(value, bool) or value is None:
        return chance.choice([True, 1, 0.5]) if value is None else not value
    if isinstance(value, int):
        return chance.choice([value + 1, value - 1, value * 2 or 2, value // 2 or 3])
    if isinstance(value, float):
        return chance.choice([value * 2, value / 2, value * 10, value * 1.1]) or 0.1
    if isinstance(value, str):
        others = [one for one in siblings if isinstance(one, str) and one != value]
        return WORDS.get(value) or chance.choice([value + "x", *chance.sample(others, min(len(others), 2))])
    return chance.sample(value, len(value)) if isinstance(value, list) else None


def mutate(folder, chance):
    """Goes down from the top at random, so that a vocabulary gets no more edits than any other key."""
    while True:
        path = chance.choice(sorted(folder.rglob("*.json")))
        owner = content = json.loads(before := path.read_text())
        keys = []
        while owner:
            keys.append(key := chance.choice(list(owner) if isinstance(owner, dict) else range(len(owner))))
            if isinstance(value := owner[key], dict | list) and value and chance.random() < 0.85:
                owner = value
                continue
            if chance.random() < 0.2:
                del owner[key]
                change = "removed"
            else:
                owner[key] = another(value, owner.values() if isinstance(owner, dict) else owner, chance)
                change = f"to {owner[key]!r:.40}"
            break
        # A prefix that the merges lack makes tokenizers abort the process.
        if content != json.loads(before) and "continuing_subword_prefix" not in keys:
            path.write_text(json.dumps(content))
            return f"{path.relative_to(folder)}: {'.'.join(map(str, keys))} {value!r:.40} {change}"


def rewrite(name, source, folder, chance):
    ways = chance.sample(["saved again", "keys shuffled", "defaults spelled out", "stray files"], chance.randint(0, 3))
    if "saved again" in ways:
        shutil.rmtree(folder)
        folder_models.save_again(name, source, folder)
    if "defaults spelled out" in ways:
        transformers.AutoConfig.from_pretrained(folder).to_json_file(folder / "config.json", use_diff=False)
        if (folder / "generation_config.json").exists():
            settings = transformers.GenerationConfig.from_pretrained(folder).to_dict()
            settings |= {key: settings[key] or value for key, value in {"top_k": 50, "num_beams": 1}.items()}
            (folder / "generation_config.json").write_text(json.dumps(settings))
    for path in sorted(folder.rglob("*config*.json")) * ("keys shuffled" in ways):
        entries = list(json.loads(path.read_text()).items())
        path.write_text(json.dumps(dict(chance.sample(entries, len(entries))), indent=chance.choice([None, 1, 4])))
    if "stray files" in ways:
        (folder / "trainer_state.json").write_text('{"epoch": 3}')
        (folder / "README.md").write_text("A copy.")
        torch.save({"state": {0: {"step": torch.ones(1)}}}, folder / "optimizer.pt")
    return ", ".join(sorted(ways)) or "copied"


def runs(model_name, seed, faulty):
    """An honest rewrite must pass with --strict too."""
    chance = random.Random(f"{model_name} {seed}")
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        source, wanted, _ = original(model_name)
        shutil.copytree(source, folder := Path(scratch, "copy"))
        edit = mutate(folder, chance) if faulty else rewrite(model_name, source, folder, chance)
        try:
            changed = not folder_models.same(wanted, folder_models.answers(model_name, folder))
        except KeyboardInterrupt:
            raise
        except BaseException:  # A panic in tokenizers is no Exception.
            changed = True
        tolerance = math.inf
        with contextlib.suppress(Exception):
            found, meant = (folder_models.one_batch(model_name, one).double() for one in (folder, source))
            tolerance = float(((found - meant).abs() / (1 + meant.abs())).nan_to_num(math.inf).max())
        try:
            report = zoo.validate_model(str(source), candidate=folder, device="cpu", strict=not faulty)
            passed, summary = report.passed, report.summary
        except zoo.ZooError as error:
            passed, summary = False, f"refused: {error}"
    seen = {"edit": edit, "changed": changed, "tolerance": tolerance, "passed": passed, "summary": summary}
    return {"kind": "folder", "model": model_name, "seed": seed} | seen
