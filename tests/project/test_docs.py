"""The commands and code of the README and the docs, run as they are written. Each page starts in a folder of its own.

A comment `exits N` on a line allows that status. A comment `<!-- not run: WHY -->` above a block leaves it out.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import zoo
from zoo.cli import main
from zoo.tasks.media.base import SAMPLES
from zoo.validate.policy import estimates, limits
from zoo.validate.policy.allowances import ALLOWANCES
from zoo.validate.reports import meanings

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?```(\w+)\n(.*?)```", re.S)
QUICK = ("porting.md",)
NET = "import torch\n\ndef make():\n    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))\n"


def blocks(page, *kinds, left_out_too=False):
    found = BLOCK.findall(PAGES[page])
    return [text for left_out, kind, text in found if kind in kinds and (left_out_too or not left_out)]


def run(command, status=0):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PATH": path}, stdin=subprocess.DEVNULL
    )
    assert done.returncode == status, f"{command[-1]}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def copies_of(pattern, folder):
    Path(folder).mkdir()
    for path in SAMPLES.glob(pattern):
        shutil.copy(path, folder)


def digits(folder):
    from sklearn.datasets import load_digits

    for at, (image, label) in enumerate(zip(load_digits().images, load_digits().target, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(f"{folder}/{label}/{at}.png")


def adapter(folder):
    Path(folder).mkdir()
    layer = "base_model.model.transformer.h.0.mlp.c_fc"
    factors = {
        f"{layer}.lora_A.weight": torch.full((2, 768), 0.01),
        f"{layer}.lora_B.weight": torch.full((3072, 2), 0.01),
    }
    save_file(factors, f"{folder}/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "fan_in_fan_out": True, "target_modules": ["c_fc"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def own_net(weights):
    Path("net.py").write_text(NET)
    torch.save(zoo.load_model("net.py:make").state_dict(), weights)


# What the pages say that the reader has.
THE_READERS_FILES = {
    "photos/": lambda name: copies_of("*.jpg", name),
    "recordings/": lambda name: copies_of("*.flac", name),
    "digits/": digits,
    "my-adapter/": adapter,
    "weights.pt": own_net,
    "tuned.pt": lambda name: zoo.convert_checkpoint("minilm", name),
}


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_of_a_kind_that_is_run_or_is_only_shown(page):
    assert {kind for _, kind, _ in BLOCK.findall(PAGES[page])} <= {"sh", "console", "python", "text", "toml"}
    assert PAGES[page].count("```") == 2 * len(BLOCK.findall(PAGES[page]))


def test_every_command_of_the_pages_and_the_help_parses():
    texts = [text for page in PAGES for text in blocks(page, "sh", "console", left_out_too=True)]
    texts += re.findall(r"\| `(zoo [^`]+)`", PAGES["README.md"])
    texts += [line for name in main.COMMANDS for line in import_module(f"zoo.cli.{name}").EXAMPLES]
    lines = re.findall(r"(?:^|\$ |-m )zoo ([^>|&\n]+)", "\n".join(texts).replace("\\\n", " "), re.M)
    group = main._group(main.COMMANDS)
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        assert not group.commands[name].make_context(name, words).args
    assert len(lines) > 60


def test_every_link_leads_to_a_file_and_its_heading():
    for page, text in PAGES.items():
        for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if page == "README.md" else ROOT / "docs") / (target or page)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if heading else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert path.exists() and (not heading or heading in anchors), (page, target, heading)


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_code_runs(page):
    for text in blocks(page, "python"):
        exec(text, names := {})
        for test in [held for name, held in names.items() if name.startswith("test_")]:
            test()


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in QUICK else pytest.mark.slow)
        for page in PAGES
        if blocks(page, "sh", "console")
    ],
)
def test_the_commands_run(page):
    shutil.copytree(ROOT / "examples", "examples")  # Through a link, a faulty line's path would lead out of here.
    for name in ("tests", "scripts"):
        Path(name).symlink_to(ROOT / name)
    for name, make in THE_READERS_FILES.items():
        if any(name in text for text in blocks(page, "sh")):
            make(name)
    for text in blocks(page, "console"):
        command, *shown = text.splitlines()
        found = run(["bash", "-c", command.removeprefix("$ ")], status=int(shown[-1].startswith("FAILED")))
        for line in (line for line in shown if line != "..."):
            assert re.search(
                re.sub(r"(\\ )+", " +", re.sub(r"\d\\\.\de(\\-|\\\+)\d\d", r"\\S+", re.escape(line))), found
            ), found
    for text in blocks(page, "sh"):
        run(["bash", "-ec", re.sub(r" +#.*exits (\d).*", r" || [ $? = \1 ]", text)])


def test_each_row_of_a_report_has_its_sentence():
    checks = {name for row in limits.LIMITS for name in row.checks} | {*limits.FLOORS, *estimates.CHECKS}
    assert all(map(meanings.meaning_of, checks)) and meanings.MEANINGS.keys() <= checks
    assert "".join(f"| `{name}` | {text} |\n" for name, text in meanings.MEANINGS.items()) in PAGES["report.md"]


def table_of_the_policy():
    def number(value):
        return re.sub(r"e-0", "e-", f"{value:.0e}" if 0 < value < 0.1 else f"{value:g}")

    def ranges(row):
        pairs = list(zip(row.least, row.most or row.least, strict=True))[:3]
        cells = [" to ".join(map(number, dict.fromkeys(pair))) for pair in pairs]
        return cells[0] if len(set(cells)) == 1 else "; ".join(cells)

    def bound(one):
        most = "the cap" if one.most is None else number(one.most)
        times = f"{one.times:g} times that" + f", up to {most}" * (most != "inf")
        return one.bound or (times if one.times < np.inf else f"Up to {most}")

    def scope(one):
        checks = "end to end" if len(one.scope) > 8 else ", ".join(one.scope)
        return checks + f", in {', '.join(one.arithmetics)}" * (
            len(one.arithmetics) < 4 or "fp32" not in one.arithmetics
        )

    rows = [(", ".join(row.checks), "Limit", ranges(row), "") for row in limits.LIMITS]
    rows += [(name, "Floor", "; ".join(f"{one:g}" for one in row.defaults), "") for name, row in limits.FLOORS.items()]
    rows += [(scope(one), f"`{one.name}`", bound(one), one.shown_by) for one in ALLOWANCES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_docs_have_the_policys_table():
    table = table_of_the_policy()
    assert f"|---|\n{table}\n\n" in PAGES["validation.md"], f"It should be:\n{table}"
