"""Faults that nobody chose: one random edit to a library's source, to a graph's node, or to a folder's JSON.

The stock libraries say whether the model changed. zoo, with default options, stands beside `assert_close` on one batch
at the tightest tolerance that passes the honest runs. It exits 1 if zoo catches under 99% of a kind, or fails an
honest run.

The oracle runs many inputs, and for a source also a cache and a training step. A mutant that can't be loaded, or raises
on an ordinary batch, is drawn again. Honest runs are rewrites that keep the meaning, and folders must pass --strict.
"""

import argparse
import itertools
import json
import logging
import sys
import warnings
from pathlib import Path

import transformers
from mutated import folders, graphs, source

KINDS = {"source": source, "graph": graphs, "folder": folders}
LEAST_CAUGHT = 0.99


def distinct(name, models, first_seed, count, faulty):
    """Honest edits may repeat, since there are few."""
    seen = set()
    for seed, model in ((seed, model) for seed in itertools.count(first_seed) for model in models):
        if len(seen) == count:
            return
        row = {"kind": name, "model": model, "seed": seed, "faulty": faulty} | KINDS[name].runs(model, seed, faulty)
        if (key := (model, row["edit"] if faulty else seed)) not in seen:
            seen.add(key)
            yield row


def summarise(name, rows):
    honest, mutants = ([row for row in rows if row["faulty"] == faulty] for faulty in (False, True))
    changed = [row for row in mutants if row["changed"]]
    caught, calm = sum(not row["passed"] for row in changed), sum(row["passed"] for row in honest)
    tightest = max((row["tolerance"] for row in honest), default=0.0)
    peer = sum(row["tolerance"] > tightest for row in changed)
    others = sum(not (row["passed"] or row["changed"]) for row in mutants)
    cells = [name, len(mutants), len(changed), caught, f"{peer} at {tightest:.1e}", others, f"{calm} of {len(honest)}"]
    print("|", " | ".join(map(str, cells)), "|")
    return caught >= LEAST_CAUGHT * len(changed) and calm == len(honest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--mutants", type=int, default=340, help="for each kind")
    parser.add_argument("--honest", type=int, default=100, help="for each kind")
    parser.add_argument("--first-seed", type=int, default=6000)
    parser.add_argument("--developed-on", action="store_true", help="the models that zoo was developed with")
    parser.add_argument("--json", type=Path, help="write every run here")
    asked, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    for name in asked.kinds:
        models = [one for one in KINDS[name].MODELS if (one in KINDS[name].DEVELOPED_ON) == asked.developed_on]
        for count, faulty in ((asked.honest, False), (asked.mutants, True)):
            for row in distinct(name, models, asked.first_seed, count, faulty):
                rows.setdefault(name, []).append(row)
                print(json.dumps(row), file=sys.stderr)
    if asked.json:
        asked.json.write_text(json.dumps(rows, indent=1))
    print("| Edit | Mutants | Changed | zoo caught | assert_close caught | Unchanged, but failed | Honest passed |")
    print("|---|---|---|---|---|---|---|")
    return int(sum(not summarise(name, of_kind) for name, of_kind in rows.items()) > 0)


if __name__ == "__main__":
    sys.exit(main())
