"""Quantizes to a weight format, and measures the file that was written."""

from collections.abc import Callable
from pathlib import Path

from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.reading import open_file
from zoo.converters import patterns
from zoo.converters.weights import cast, int8_weights
from zoo.errors import BadInput, CheckFailed
from zoo.options import ConvertOptions
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.result import Conversion, Quality
from zoo.validate.policy import limits
from zoo.validate.policy.judge import Policy


def quantize_weights(
    origin: Origin, asked: ConvertOptions, result: Conversion
) -> tuple[Checkpoint, Callable[[Path], None]]:
    """The weights to write, and what judges the written file."""
    source = origin.weights
    if asked.quantize == "int8-dynamic":
        weights = _dynamic(origin, asked)
    else:
        spared = patterns.spared(asked.keep_float, source)
        weights = int8_weights.quantize(source, spared)
        if dtype := asked.dtype:
            weights = weights.mapped(lambda name, held: held if name in spared else cast.cast_tensor(name, held, dtype))

    def by_tensors(staged: Path) -> None:
        with open_file(staged) as copy:
            changed = [name for name in source if copy[name].quantization and not source[name].quantization]
            result.quality = tensor_quality(
                {name: int8_weights.snr_db(source[name], copy[name]) for name in changed}, asked
            )

    def by_outputs(staged: Path) -> None:
        from zoo.pipeline.convert.judging import Judge
        from zoo.tasks.datasets import calibration_and_test
        from zoo.tasks.table import task_of

        task = task_of(model, asked.batch_options)
        test = calibration_and_test(task, asked.batch_options, calibrates=False)[1]
        batch = task.default_batch(task.batch_size, asked.seed) if task.generates else None
        Judge(task, asked, result).approve(staged, [batch or test.pieces[0]], "int8", test)

    if origin.model is None:
        return weights, by_tensors
    model = origin.model()
    return weights, by_outputs


def tensor_quality(ratios: dict[str, float], asked: ConvertOptions) -> Quality:
    floor = Policy(floors=asked.floors).floor(limits.SNR, "int8")
    worst = sorted(ratios, key=ratios.__getitem__)
    measured_on = f"the worst tensor, {worst[0]}. With --model, the outputs are measured"
    quality = Quality(ratios[worst[0]], floor, measured_on, tensor_snr_db=ratios)
    if not quality.passed:
        below = "".join(f"\n  {name}  {ratios[name]:.1f} dB" for name in worst[:10] if ratios[name] < floor)
        raise CheckFailed(
            f"these tensors are below the floor of {floor:g} dB, so the result was discarded:{below}\n"
            "Spare them with --keep-float, or move the floor with --min-snr."
        )
    return quality


def _dynamic(origin: Origin, asked: ConvertOptions) -> Checkpoint:
    from zoo.models import qint8
    from zoo.models.torch_state import from_state_dict

    assert origin.model is not None
    module = origin.model().module
    spared = patterns.spared(asked.keep_float, origin.weights)
    layers = [
        name
        for name, layer in module.named_modules()
        if type(layer) in qint8.DYNAMIC_LAYERS and not spared & dict(layer.named_parameters(name)).keys()
    ]
    if not layers:
        raise BadInput(
            "there is nothing to quantize: the model has no linear or recurrent layer left. Try int8-weights."
        )
    return from_state_dict(qint8.quantize_dynamic(module, layers).state_dict())
