"""Writes a file of weights. A copy or a cast streams, and imports no torch."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from zoo.checkpoints import table, writing
from zoo.checkpoints.checkpoint import Checkpoint
from zoo.checkpoints.huggingface.configs import QUANTIZATION
from zoo.checkpoints.reading import open_file
from zoo.converters import patterns
from zoo.converters.folder.codes import check_beside_config
from zoo.converters.weights import cast, int8_weights
from zoo.errors import BadInput, CheckFailed, warn
from zoo.options import FLOORS, ConvertOptions
from zoo.options.convert import OF_A_BATCH
from zoo.pipeline.convert.origin import Origin
from zoo.pipeline.convert.result import READ_BACK, Conversion, Quality
from zoo.validate.policy import limits

_ONLY_ZOO = "only zoo's loader understands this int8 file: use zoo.load_model or zoo.load_checkpoint."


def options_used(asked: ConvertOptions, has_model: bool) -> Iterator[str]:
    if asked.quantize == "int8-dynamic" and asked.dtype not in (None, "float32"):
        raise BadInput("--quantize int8-dynamic computes in float32: leave --dtype out.")
    yield from ("drop_tied", "shard_size")
    if asked.quantize:
        yield from (*FLOORS, *OF_A_BATCH) if has_model else ("min_snr",)


def convert(origin: Origin, dest: Path, asked: ConvertOptions, result: Conversion) -> None:
    weights = _dynamic(origin, asked) if asked.quantize == "int8-dynamic" else _rounded(origin.weights, asked)
    if origin.weights.format == table.ONNX:
        warn("these are the graph's initializers. An exporter may have renamed, transposed or folded the weights")
    elif QUANTIZATION in weights.metadata:
        result.notes.append("the codes and scales are copied as they are. Their library needs config.json beside them")
    is_int8 = any(tensor.quantization for tensor in weights.values())
    if is_int8 and (result.format != "torch" or asked.quantize == "int8-weights"):
        result.notes.append(f"{_ONLY_ZOO} Other loaders raise an error")
    check_beside_config(weights, dest)
    result.files = writing.save(
        weights,
        dest,
        result.format,
        origin.provenance,
        force=asked.force,
        drop_tied=asked.drop_tied,
        shard_size=int(asked.shard_size) if asked.shard_size else None,
        approve=partial(_approve, origin, asked, result),
    )
    result.tensors, result.warnings = len(weights), weights.warnings or result.warnings


def _rounded(source: Checkpoint, asked: ConvertOptions) -> Checkpoint:
    spared, dtype = patterns.spared(asked.keep_float, source), asked.dtype
    if not asked.quantize:
        return cast.cast(source, dtype, spared) if dtype else source
    weights = int8_weights.quantize(source, spared)
    return weights.mapped(
        lambda name, tensor: cast.cast_tensor(name, tensor, dtype) if dtype and name not in spared else tensor
    )


def _approve(origin: Origin, asked: ConvertOptions, result: Conversion, staged: Path) -> None:
    result.checks.append(READ_BACK)
    if asked.quantize and origin.model:
        from zoo.pipeline.convert.judging import Judge
        from zoo.tasks.datasets import calibration_and_test, with_spare_photographs

        judge = Judge(origin.model(), asked, result, origin.base)
        task = judge.task
        test = with_spare_photographs(task, calibration_and_test(task, asked.batch_options, calibrates=False)[1])
        batch = task.default_batch(task.batch_size, asked.seed) if task.generates else None
        return judge.approve(staged, [batch or test.pieces[0]], "int8", test)
    result.was_not_run()
    if asked.quantize:
        with open_file(staged) as copy:
            source = origin.weights
            changed = [name for name in source if copy[name].quantization and not source[name].quantization]
            ratios = {name: int8_weights.snr_db(source[name], copy[name]) for name in changed}
        result.quality = tensor_quality(ratios, asked)


def tensor_quality(ratios: dict[str, float], asked: ConvertOptions) -> Quality:
    floor = limits.FLOORS[limits.SNR].of("int8") if asked.min_snr is None else asked.min_snr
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
