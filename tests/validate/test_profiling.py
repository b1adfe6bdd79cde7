import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import EventList, FunctionEvent

from zoo.validate.devices.profiling import profile_torch, seconds_by_kernel


def rows_of_a_step():
    """As torch reports them: an operator, its two kernels, and an annotation that spans both on the device."""

    def event(name, start, end, place, **details):
        return FunctionEvent(start, name, 0, start, end, stack=[], use_device="cuda", device_type=place, **details)

    operator = event("aten::cudnn_convolution", 0, 5, DeviceType.CPU)
    kernels = [event("gemm", 10, 40, DeviceType.CUDA), event("transpose", 40, 50, DeviceType.CUDA)]
    for kernel in kernels:
        operator.append_kernel(kernel.name, 0, kernel.time_range.elapsed_us())
    events = EventList([operator, *kernels, event("step", 9, 51, DeviceType.CUDA, is_user_annotation=True)])
    events._build_tree()
    return events.key_averages()


def test_time_on_a_gpu_is_counted_once():
    rows = rows_of_a_step()
    assert [row.self_device_time_total for row in rows] == [40, 30, 10, 42]
    expected = {"gemm": 30e-6, "transpose": 10e-6, "aten::cudnn_convolution": 0, "step": 0}
    assert seconds_by_kernel(rows, torch.device("cuda")) == pytest.approx(expected)


def test_time_on_the_cpu_is_the_operators_own():
    assert seconds_by_kernel(rows_of_a_step(), torch.device("cpu"))["aten::cudnn_convolution"] == pytest.approx(5e-6)


@pytest.mark.real_gpu("kernels to profile")
def test_the_kernels_add_up_to_what_the_trace_shows():
    matrix = torch.ones(2048, 2048, device="cuda")
    profile = profile_torch(lambda: (matrix @ matrix).sum().item(), matrix.device)
    traced = sum(event["dur"] for event in profile.events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    assert traced and sum(profile.seconds.values()) == pytest.approx(traced / 1e6, rel=0.05)
