"""The runtimes of modules, by the names that `--executor` takes. Each is imported when it is asked for."""

from importlib import import_module

from zoo.validate.backends.module.eager import EagerRuntime

_HOMES = {
    "eager": ("eager", "EagerRuntime"),
    "channels-last": ("eager", "ChannelsLastRuntime"),
    "export": ("executors.graphs", "ExportRuntime"),
    "compile": ("executors.graphs", "CompileRuntime"),
    "recompute": ("executors.recompute", "RecomputeRuntime"),
    "data-parallel": ("executors.data_parallel", "DataParallelRuntime"),
}


def runtime_of(executor: str) -> type[EagerRuntime]:
    home, name = _HOMES[executor]
    runtime: type[EagerRuntime] = getattr(import_module(f"zoo.validate.backends.module.{home}"), name)
    return runtime
