"""Every option, declared once for the library, the command line and sweeps. Plain data, without torch."""

from zoo.options.convert import ConvertOptions
from zoo.options.shared import FLOORS, TASKS, BatchOptions, Floors, ModelOptions
from zoo.options.validate import (
    ABOUT_THE_VERDICT,
    ABOUT_TRAINING,
    ALGORITHMS,
    EXECUTORS,
    ONNX_EXECUTOR,
    PRECISIONS,
    STAGES,
    STORED,
    ValidateOptions,
)
