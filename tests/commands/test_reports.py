import html
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import nets
import pytest
from support import factory

import zoo
from zoo.pipeline.jobs import Job
from zoo.validate.reports import files

HOSTILE = "<script>window['ran']=1</script><img src=x>\x01&"
# Added to a copy of the page, to ask the browser what it made of it.
PROBE = """<script>
const box = selector => document.querySelector(selector).getBoundingClientRect();
document.title = JSON.stringify({
  ran: window.ran || 0, foreign: document.querySelectorAll("img, script").length - 1,
  fetched: performance.getEntriesByType("resource").length,
  rows: [...document.querySelectorAll("#matrix tbody td:first-of-type")].map(cell => cell.textContent),
  culprit: document.querySelector("text.culprit").textContent,
  above: box("circle.beyond").bottom < box("line.limit.training").top,
  overflow: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@pytest.fixture
def folder():
    module, port = nets.seeded(nets.mlp), nets.seeded(nets.mlp)
    for model in (module, port):
        model.add_module(HOSTILE, nets.seeded(nets.nn.Linear, 4, 4))
    port[-1].weight.data *= 1.01
    job = Job("model", {})
    results = [job.result(zoo.validate_model(module, candidate=other, device="cpu"), 1) for other in (None, port)]
    files.write_reports(files.prepare(Path("out")), files.summary_of([*results, job.failure(HOSTILE, 1)]))
    return Path("out")


def test_junit_counts_and_keeps_names_as_text(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert [(suite.get("errors"), suite.get("failures") != "0") for suite in root] == [
        ("0", False),
        ("0", True),
        ("1", False),
    ]
    assert "<script>" in root.find(".//error").get("message")


def test_the_page_in_chromium(folder, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium")
    page = (folder / "report.html").read_text()
    assert not re.search(r"https?:", page)
    Path("probe.html").write_text(re.sub("<meta http-equiv.*?>", "", page).replace("</body>", PROBE + "</body>"))
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *flags, "--window-size=1200,900", "--dump-dom", Path("probe.html").absolute().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search("<title>(.*?)</title>", shown)[1]))
    assert found == {
        **{"ran": 0, "foreign": 0, "fetched": 0, "rows": ["failed", "error", "passed"]},
        **{"culprit": f"culprit: {HOSTILE}".replace("\x01", "\\x01"), "above": True, "overflow": False},
    }


def test_the_command_in_a_report_repeats_the_run(cli):
    model = f"{Path(shutil.copy(nets.__file__, '.')).absolute()}:mlp"
    first = cli("validate", model, "--model-arg", "width=7", "--seed", 3, "--input-shape", 12, "--out", "out", "--json")
    result = files.read_results(Path("out"))[0]
    assert cli(*shlex.split(result["command"])[1:], "--json").json["checks"] == first.json["checks"] == result["checks"]


def test_an_error_replaces_an_earlier_pass_but_never_a_strangers_file(cli):
    cli("validate", factory("mlp"), "--out", "out")
    assert cli("validate", factory("mlp"), "--checkpoint", "missing.pt", "--out", "out").status == 2
    assert not json.loads(Path("out/results.json").read_text())["passed"]
    Path("results.json").write_text("[1]")
    assert cli("validate", factory("mlp"), "--out", ".").status == 2 and Path("results.json").read_text() == "[1]"
