"""Every task. The first that the model's own files speak for is chosen, unless `--task` names one."""

from zoo.checkpoints.checkpoint import listing
from zoo.errors import BadInput
from zoo.models.build import Model
from zoo.options import BatchOptions
from zoo.tasks.base import Task
from zoo.tasks.classify import Classify
from zoo.tasks.denoise import Denoise
from zoo.tasks.describe import Describe
from zoo.tasks.detect import Detect
from zoo.tasks.embed import Embed
from zoo.tasks.generate import Generate
from zoo.tasks.rerank import Rerank
from zoo.tasks.transcribe import Transcribe
from zoo.tasks.translate import Translate

TASKS: list[type[Task]] = [Denoise, Detect, Transcribe, Translate, Describe, Generate, Rerank, Classify, Embed, Task]


def task_of(model: Model, options: BatchOptions) -> Task:
    kinds = TASKS
    if model.record.library == "onnx":
        from zoo.tasks.graphs import OF_GRAPHS as kinds  # which imports ONNX
    tasks = [kind(model, options.input_shape, bool(options.task)) for kind in kinds]
    if not options.task:
        return next(task for task in tasks if task.is_the_models())
    if (task := next((task for task in tasks if task.name == options.task), None)) is None:
        raise BadInput(f"a graph's --task is {listing([str(task.name) for task in tasks[:-1]])}, not {options.task}.")
    if why := task.misfit():
        raise BadInput(f"--task {options.task} does not fit {model.record.name}: {why}.")
    return task
