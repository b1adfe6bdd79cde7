import nets
import pytest
import torch
from support import check, factory, run_zoo

import zoo
from zoo.validate.backends.onnx.providers import Provider
from zoo.validate.devices import accelerators
from zoo.validate.devices import flags as torch_flags


def test_gpu_never_falls_back(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_zoo("validate", "resnet18", "--device", "gpu")
    assert (done.returncode, done.stdout) == (3, "") and "needs a GPU, and" in done.stderr


def test_tf32_on_a_cpu_is_refused(cli):
    assert cli("validate", factory("mlp"), "--device", "cpu", "--precision", "tf32").status == 3


@pytest.mark.parametrize(("precision", "algorithms"), [("fp32", "reproducible"), ("tf32", "fastest")])
def test_flags_are_set_and_read_back(precision, algorithms, device):
    with torch_flags.arithmetic(accelerators.resolve(device), precision, algorithms) as flags:
        assert (
            flags["cudnn.allow_tf32"] == flags["matmul.allow_tf32"] == flags["cudnn.benchmark"] == (precision == "tf32")
        )
        assert flags["deterministic_algorithms"] == (algorithms == "reproducible")


def test_out_of_memory_is_the_environments_fault():
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    module = nets.mlp()
    module.fc2.register_forward_hook(run_out)
    with pytest.raises(zoo.Unavailable, match="--batch-size"):
        zoo.validate_model(module, device="cpu")


def test_only_shape_arithmetic_may_stay_on_the_cpu():
    def node(name, size):
        return {"args": {"provider": "CPUExecutionProvider", "op_name": name, "output_size": str(size)}}

    on_a_card = Provider("CUDAExecutionProvider", torch.device("cuda", 0))
    with pytest.raises(zoo.Unavailable, match="run Conv on the CPU"):
        on_a_card.left_to_others([node("Gather", 8), node("Conv", 4096)])


@pytest.mark.gpu
def test_a_gpu_report_has_the_card_and_all_three_errors():
    report = zoo.validate_model(factory("resnet"), input_shape=(3, 32, 32), device="gpu")
    outputs = check(report, "inference.outputs")
    assert report.passed and outputs.cpu_error > 0 and outputs.direct_difference is not None
    assert {"gpu", "driver", "cuda", "cudnn"} <= report.environment.keys()


@pytest.mark.gpu
def test_tf32_is_really_used_and_has_its_own_limits():
    errors = {}
    for precision in ("fp32", "tf32"):
        report = zoo.validate_model(
            nets.seeded(torch.nn.Linear, 512, 512), batch_size=64, device="gpu", precision=precision
        )
        assert report.passed
        errors[precision] = check(report, "inference.outputs").error
    assert errors["tf32"] > 10 * errors["fp32"]
