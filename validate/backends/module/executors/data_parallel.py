"""DistributedDataParallel in real processes: NCCL across GPUs, and otherwise gloo on 127.0.0.1."""

import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from zoo.child import Child, Ended
from zoo.errors import CheckFailed, ZooError, blaming, brief, of_the_machine
from zoo.models.batch import Batch
from zoo.validate.backends.module.eager import EagerRuntime
from zoo.validate.core import metrics
from zoo.validate.core.decisions import Recorder
from zoo.validate.core.runtime import Observation, Profile, Setup, Tensors, Watch, merged
from zoo.validate.devices.accelerators import api_of, is_gpu
from zoo.validate.devices.profiling import profile_of

TIMEOUT_SECONDS = 600.0


class DataParallelRuntime(EagerRuntime):
    executor = "data-parallel"
    why_no_layers = "the replicas run in other processes"
    is_baseline = False
    takes_probes = shows_operators = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        gpus = api_of(self.device).device_count() if is_gpu(self.device) else 0
        self.replicas = 2
        own = distributed.Backend.default_device_backend_map[self.device.type]
        self._backend = own if gpus > 1 and distributed.is_backend_available(own) else "gloo"
        second = torch.device(self.device.type, (self.device.index + 1) % gpus) if gpus else self.device
        self._devices = [self.device, second]
        self.notes.append(
            f"{self.replicas} replicas over {self._backend}; batch norm sees each one's share of the batch"
        )
        self._workers: list[Child] = []
        self._cleanup = ExitStack()

    def run(self, setup: Setup) -> Observation:
        return _joined(self._ask("run", setup.shards(self.replicas)))

    def watch(self, setup: Setup, layers: Collection[str] = ()) -> Watch:
        return Watch(_joined([seen.observation for seen in self._ask("watch", setup.shards(self.replicas))]))

    @contextmanager
    def repeating(self, setup: Setup) -> Iterator[Callable[[], object]]:
        self._ask("begin", setup.shards(self.replicas))
        yield lambda: self._ask("repeat", [None] * self.replicas)
        self._ask("end", [None] * self.replicas)

    def profile(self, setup: Setup) -> Profile:
        first: Profile = self._ask("profile", setup.shards(self.replicas))[0]
        return first

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers.clear()
        self._cleanup.close()

    def _start(self) -> None:
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="zoo-"))) / "store"
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        threads = max(1, torch.get_num_threads() // self.replicas)
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._workers = [Child(f"{__name__}:serve", environment) for _ in range(self.replicas)]
        shared = self.precision, self.algorithms, self.pairing, self.make_optimizer, self.dtype, self.without
        group = {"backend": self._backend, "init_method": store.as_uri(), "world_size": self.replicas}
        self._ask("start", [({**group, "rank": at}, (self.module, on, *shared)) for at, on in enumerate(self._devices)])

    def _ask(self, action: str, arguments: list[Any]) -> list[Any]:
        try:
            if not self._workers:
                self._start()
            for worker, argument in zip(self._workers, arguments, strict=True):
                with blaming("the model can't be sent to the replicas"):
                    message = _dumps((action, argument), self.module)
                worker.send(message)
            return self._answers()
        except BaseException:
            self.close()
            raise

    def _answers(self) -> list[Any]:
        answers: dict[int, Any] = {}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while waiting := {worker.connection: at for at, worker in enumerate(self._workers) if at not in answers}:
            ready: list[Any] = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise CheckFailed(f"replica {min(waiting.values())} gave no answer within {TIMEOUT_SECONDS:g} seconds")
            rank = waiting[ready[0]]
            answers[rank] = self._answer_of(rank)
            if isinstance(answers[rank], ZooError):
                time.sleep(0.2)  # One replica's death reaches the others as a broken connection.
                for at, worker in enumerate(self._workers):
                    while worker.connection.poll():
                        self._answer_of(at)
                raise answers[rank]
        return [answers[rank] for rank in sorted(answers)]

    def _answer_of(self, rank: int) -> Any:
        try:
            return pickle.loads(self._workers[rank].receive())
        except Ended as ended:
            raise CheckFailed(f"replica {rank} died: {ended}") from None


def _joined(runs: list[Observation]) -> Observation:
    first, whole = runs[0], merged(runs)
    # DDP has averaged the gradients of parameters already; averaging again would hide a replica that was left out.
    averaged = {name: tensor for name, tensor in first.gradients.items() if not name.startswith("input:")}
    unequal = [
        name
        for name, tensor in first.updated.items()
        if not all(metrics.same_bits(run.updated[name], tensor) for run in runs)
    ]
    return replace(whole, gradients=whole.gradients | averaged, unequal_replicas=unequal)


class _Replica(EagerRuntime):
    """Whatever makes one replica run again must make the others do so too, or they would wait for each other."""

    executor = DataParallelRuntime.executor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.workarounds.lenient = True

    def overflowed(self, gradients: Tensors) -> bool:
        return super().overflowed({name: tensor for name, tensor in gradients.items() if not name.startswith("input:")})

    @contextmanager
    def prepared(self, setup: Setup, sparing: bool = False) -> Iterator[None]:
        with super().prepared(setup):
            self._wrapped: nn.Module = self.module
            if any(parameter.requires_grad for parameter in self.module.parameters()):
                self._wrapped = DistributedDataParallel(self.module, find_unused_parameters=True)
            yield
            if isinstance(self._wrapped, DistributedDataParallel):
                self._wrapped._remove_autograd_hooks()

    def forward(self, batch: Batch, setup: Setup, recorder: Recorder | None) -> Any:
        with self.intercepting(setup, recorder):
            return batch.feed(self._wrapped)


def serve(parent: Connection) -> None:
    """A worker's whole life: it answers its parent until it is killed."""
    timing = ExitStack()
    while True:
        message = parent.recv_bytes()
        answer: Any = None
        try:
            action, argument = pickle.loads(message)
            if action == "start":
                replica = _Replica(*argument[1])
                if is_gpu(replica.device):
                    api_of(replica.device).set_device(replica.device)
                distributed.init_process_group(**argument[0], timeout=timedelta(seconds=TIMEOUT_SECONDS))
            elif action == "begin":
                work = timing.enter_context(replica.repeating(argument))
            elif action == "repeat":
                work()
            elif action == "profile":
                answer = profile_of(replica, argument)
            elif action == "end":
                timing.close()
            else:
                answer = getattr(replica, action)(argument)
        except Exception as error:
            unexpected = of_the_machine(error) or CheckFailed(f"a replica failed: {brief(error)}")
            answer = error if isinstance(error, ZooError) else unexpected
        parent.send_bytes(pickle.dumps(answer))


def _dumps(message: Any, module: nn.Module) -> bytes:
    """Classes from a factory's file or a test can't be imported by name, so they travel whole."""
    homes = {type(layer).__module__ for layer in module.modules()} | {
        name for name in sys.modules if "zoo_factory_" in name
    }
    own = [sys.modules[name] for name in homes if name in sys.modules and not _is_installed(sys.modules[name])]
    for python_module in own:
        cloudpickle.register_pickle_by_value(python_module)
    try:
        return bytes(cloudpickle.dumps(message))
    finally:
        for python_module in own:
            cloudpickle.unregister_pickle_by_value(python_module)


def _is_installed(python_module: Any) -> bool:
    return python_module.__name__.startswith("zoo.") or "-packages" in str(getattr(python_module, "__file__", ""))
