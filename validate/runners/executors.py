"""The runners of modules, by the names that `--executor` takes. Each is imported when it is asked for."""

from importlib import import_module

from zoo.validate.runners.module import ModuleRunner

_HOMES = {
    "eager": ("module", "ModuleRunner"),
    "channels-last": ("module", "ChannelsLastRunner"),
    "export": ("graphs", "ExportRunner"),
    "compile": ("graphs", "CompileRunner"),
    "recompute": ("recompute", "RecomputeRunner"),
    "data-parallel": ("data_parallel", "DataParallelRunner"),
}


def module_runner(executor: str) -> type[ModuleRunner]:
    home, name = _HOMES[executor]
    runner: type[ModuleRunner] = getattr(import_module(f"zoo.validate.runners.{home}"), name)
    return runner
