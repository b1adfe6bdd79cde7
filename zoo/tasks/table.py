"""Every task. The first that the model's own files speak for is chosen, unless `--task` names one."""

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
    tasks = [kind(model, options.input_shape, bool(options.task)) for kind in TASKS]
    if not options.task:
        return next(task for task in tasks if task.is_the_models())
    task = next(task for task in tasks if task.name == options.task)
    if why := task.misfit():
        raise BadInput(f"--task {options.task} does not fit {model.record.name}: {why}.")
    return task
