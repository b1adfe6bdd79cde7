"""A seeded slice of benchmarks/census.py."""

import random

import census
import pytest

VERDICTS = [question for question in census.QUESTIONS if question != "export"]
# Each was once a false alarm.
KNOWN = [("transformers", name) for name in ("switch_transformers", "glm_moe_dsa", "phimoe", "xlnet")]
KNOWN += [("torch", "nn.CTCLoss"), ("torch", "nn.SoftMarginLoss")]


def wrong_answers(library, name, questions):
    found = dict(census.answers(library, name, questions, {"seed": 0, "device": "cpu"}))
    return {question: answer for question, answer in found.items() if answer not in (census.RIGHT, census.NOT_STOCK)}


@pytest.mark.parametrize(("library", "name"), KNOWN)
def test_a_model_that_was_a_false_alarm(library, name):
    assert not wrong_answers(library, name, VERDICTS)


@pytest.mark.parametrize(("library", "count"), [("transformers", 4), ("torch", 12), ("timm", 1), ("torchvision", 1)])
def test_a_seeded_slice(library, count):
    names = random.Random(5).sample(census.source(library).names(), count)
    wrong = {name: wrong_answers(library, name, VERDICTS + ["export"] * (name == names[0])) for name in names}
    built = {name: answers for name, answers in wrong.items() if "built" not in answers}
    assert built and not any(built.values()), wrong
