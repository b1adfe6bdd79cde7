"""A backend from outside the package: a perceptron in a JSON file, run by NumPy."""

import json

import numpy as np
import torch

from zoo.validate.core.reference import Reference
from zoo.validate.core.runtime import Observation, Runtime
from zoo.validate.core.stored import stored_in
from zoo.validate.core.subject import Subject

RUNS_IN_FLOAT64 = True


class InNumpy(Runtime):
    executor = "numpy"

    def __init__(self, slope, dtype):
        super().__init__()
        self.slope, self.dtype = slope, dtype

    def run(self, setup):
        (x,) = setup.batch.tensors.values()
        weights = {name: tensor.numpy().astype(self.dtype) for name, tensor in setup.weights.items()}
        hidden = x.numpy().astype(self.dtype) @ weights["fc1.weight"].T + weights["fc1.bias"]
        output = np.maximum(hidden, self.slope * hidden) @ weights["fc2.weight"].T + weights["fc2.bias"]
        return Observation({"output": torch.from_numpy(output)})


def recognises(source):
    return source.path is not None and source.path.suffix == ".perceptron"


def open_subject(source, request, reference):
    stored = json.loads(source.path.read_text())
    weights = {name: torch.tensor(values) for name, values in stored["weights"].items()}
    runtime = InNumpy(stored["slope"], np.float32)
    if reference is None:
        return Subject(runtime, weights, reference=Reference(InNumpy(stored["slope"], np.float64), runtime, weights))
    tensors = stored_in(weights, reference.standard.counterparts(weights))
    return Subject(runtime, weights, tensors, source.path.name, is_port=True)
