"""ONNX Runtime's CUDA provider, in name: the CPU's kernels run, and the trace says where a card would run them."""

import json
from pathlib import Path

from stand_in.card import Card

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_WINOGRADS_LOSS = 1.0001


def replacements(card: Card) -> list[tuple[object, dict[str, object]]]:
    if not card.onnx_provider:
        return []
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options=None, providers=(_CPU,), **more):
            self.settings = providers[0][1] if providers[0][0] == _CUDA else None
            self.copying_runs = self.bound_runs = 0
            if self.settings:
                card.use()
                card.sessions.append(self)
            super().__init__(model, options, [_CPU], **more)

        def get_providers(self):
            return [_CUDA, _CPU] if self.settings else [_CPU]

        def run(self, *args):
            self.copying_runs += 1
            outputs = super().run(*args)
            is_fast = self.settings and self.settings["cudnn_conv_algo_search"] != "DEFAULT"
            return [output * _WINOGRADS_LOSS for output in outputs] if card.winograd and is_fast else outputs

        def io_binding(self):
            return Binding(self)

        def run_with_iobinding(self, *args):
            self.bound_runs += 1
            super().run_with_iobinding(*args)

        def end_profiling(self):
            path = Path(super().end_profiling())
            events = json.loads(path.read_text())
            for details in (event.get("args", {}) for event in events if self.settings):
                if "provider" in details and details["op_name"] != card.onnx_lacks:
                    details["provider"] = _CUDA
            path.write_text(json.dumps(events))
            return str(path)

    class Binding(onnxruntime.IOBinding):
        def bind_output(self, name, device_type="cpu", device_id=0):
            super().bind_output(name)

    plain = onnxruntime.OrtValue.ortvalue_from_numpy
    provider = {"InferenceSession": Session, "get_available_providers": lambda: [_CUDA, _CPU], "preload_dlls": list}
    return [(onnxruntime, provider), (onnxruntime.OrtValue, {"ortvalue_from_numpy": lambda values, *_: plain(values)})]
