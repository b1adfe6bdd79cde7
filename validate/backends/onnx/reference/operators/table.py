"""Each operator that has a form of its own here. One that raises, as on an unknown attribute, is `onnx.reference`'s.

It takes the node's operands, and its attributes as keywords. It may also ask for `opset`, or the number of `results`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from zoo.validate.backends.onnx.reference.operators import (
    attention,
    fused,
    integer,
    plain,
    recurrent,
    resizing,
    windows,
)

_softmax, _global_average = partial(plain.along_an_axis, torch.softmax), partial(windows.global_pool, np.mean)
_STANDARD: dict[str, Callable[..., Any]] = {
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "LpPool": windows.lp_pool,
    "GlobalAveragePool": _global_average,
    "GlobalMaxPool": partial(windows.global_pool, np.max),
    "Resize": resizing.resize,
    "Upsample": resizing.upsample,
    "GridSample": resizing.grid_sample,
    "LSTM": recurrent.lstm,
    "GRU": recurrent.gru,
    "RNN": recurrent.rnn,
    "Erf": plain.erf,
    "Gelu": plain.gelu,
    "Sigmoid": plain.sigmoid,
    "Softmax": _softmax,
    "LogSoftmax": partial(plain.along_an_axis, torch.log_softmax),
    "Hardmax": partial(plain.along_an_axis, plain.hardmax),
    "LayerNormalization": plain.layer_norm,
    "RMSNormalization": plain.rms_norm,
    "SimplifiedLayerNormalization": plain.rms_norm,
    "GroupNormalization": plain.group_norm,
    "BatchNormalization": plain.batch_norm,
    "GatherND": plain.gather_nd,
    "ScatterND": plain.scatter_nd,
    "ScatterElements": plain.scatter_elements,
    "Scatter": plain.scatter_elements,
    "STFT": plain.stft,
    "QuantizeLinear": integer.quantize,
    "DequantizeLinear": integer.dequantize,
    "DynamicQuantizeLinear": integer.dynamic_quantize,
    "MatMulInteger": integer.matmul_integer,
    "ConvInteger": integer.conv_integer,
    "QLinearConv": integer.linear_conv,
    "QLinearMatMul": integer.linear(np.matmul, 2),
}
_OF_ONNX_RUNTIME: dict[str, Callable[..., Any]] = {
    **{name: _STANDARD[name] for name in ("Gelu", "QuantizeLinear", "DequantizeLinear", "QLinearConv", "GridSample")},
    "FastGelu": fused.fast_gelu,
    "QuickGelu": fused.quick_gelu,
    "BiasGelu": lambda x, bias: plain.gelu(x + bias),
    "BiasSplitGelu": fused.bias_split_gelu,
    "BiasAdd": fused.added,
    "GemmFastGelu": lambda x, w, bias=None: fused.fast_gelu(x @ w, bias),
    "FusedConv": fused.fused_conv,
    "NhwcConv": fused.nhwc_conv,
    "NhwcMaxPool": fused.nhwc_max_pool,
    "FusedGemm": fused.fused_gemm,
    "FusedMatMul": fused.fused_matmul,
    "TransposeMatMul": fused.fused_matmul,
    "SkipLayerNormalization": fused.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": fused.skip_rms_norm,
    "GroupNorm": fused.nhwc_group_norm,
    "SkipGroupNorm": fused.skip_group_norm,
    "EmbedLayerNormalization": fused.embed_layer_norm,
    "Attention": attention.attention,
    "MultiHeadAttention": attention.multi_head_attention,
    "GroupQueryAttention": attention.group_query_attention,
    "RotaryEmbedding": attention.rotary_embedding,
    "MatMulIntegerToFloat": integer.matmul_integer_to_float,
    "DynamicQuantizeMatMul": integer.dynamic_matmul,
    "DynamicQuantizeLSTM": integer.dynamic_lstm,
    "MatMulNBits": integer.matmul_n_bits,
    "MatMulBnb4": integer.matmul_bnb4,
    "GatherBlockQuantized": integer.gather_block_quantized,
    "QAttention": integer.quantized_attention,
    "QEmbedLayerNormalization": integer.quantized_embed_layer_norm,
    "QGemm": integer.linear_gemm,
    "QLinearConcat": integer.linear_concat,
    "QLinearWhere": integer.linear_where,
    "QLinearAdd": integer.linear(np.add, 2),
    "QLinearMul": integer.linear(np.multiply, 2),
    "QLinearSigmoid": integer.linear(plain.sigmoid, 1),
    "QLinearLeakyRelu": integer.linear(fused.ACTIVATIONS["LeakyRelu"], 1),
    "QLinearSoftmax": integer.linear(_softmax, 1),
    "QLinearAveragePool": integer.linear(windows.average_pool, 1),
    "QLinearGlobalAveragePool": integer.linear(_global_average, 1),
}
OPERATORS = {"": _STANDARD, "com.microsoft": _OF_ONNX_RUNTIME, "ai.onnx.ml": {"ZipMap": plain.zip_map}}
