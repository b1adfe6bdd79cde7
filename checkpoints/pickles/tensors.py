"""Recognises the inert calls that stand for tensors, and turns them into lazy tensors."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zoo.checkpoints.checkpoint import Piece
from zoo.checkpoints.digest import fingerprint
from zoo.checkpoints.dtypes import DTYPES, FROM_TORCH_STORAGE
from zoo.checkpoints.io.regions import Region
from zoo.checkpoints.io.stored import stored_tensor
from zoo.checkpoints.pickles import numpy_objects, subclasses
from zoo.checkpoints.pickles.containers import members
from zoo.checkpoints.pickles.machine import Call, Global, Persistent
from zoo.checkpoints.pickles.subclasses import size_of
from zoo.checkpoints.tensor import Quantization, Tensor
from zoo.errors import BadInput

_USUAL = "torch._utils._rebuild_tensor_v2"
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_UNREADABLE = {
    "_rebuild_meta_tensor_no_storage": "is on the meta device, so the file holds no values for it",
    "_rebuild_wrapper_subclass": "is a tensor subclass that only its own library can unpack",
    "_rebuild_nested_tensor": "is a nested tensor, which has no single shape",
}


class Storage(NamedTuple):
    key: Any
    region: Region
    dtype: str
    offset: int = 0  # in elements


def storage_dtype(storage_class: Global) -> str:
    name = storage_class.path.rpartition(".")[2]
    if name == "UntypedStorage":
        return "uint8"
    if name not in FROM_TORCH_STORAGE:
        raise BadInput(f"it uses the unsupported storage type {name}")
    return FROM_TORCH_STORAGE[name]


class TensorReader:
    """`resolve` finds what a persistent reference, or a storage pickled by value, stands for."""

    def __init__(self, resolve: Callable[[Any], Storage | Tensor], big_endian: bool = False) -> None:
        self._resolve, self._big_endian = resolve, big_endian
        self._views: dict[tuple[Any, ...], Tensor] = {}
        self._seen: dict[Call, Tensor | None] = {}
        self.densified = 0
        self.pieces: dict[Tensor, Piece] = {}
        self.attached: dict[Tensor, list[str]] = {}  # the names of tensors that are attributes of a tensor

    @staticmethod
    def is_tensor(value: Any) -> bool:
        if isinstance(value, Persistent):
            return not isinstance(value.reference, tuple)  # the tar format numbers its tensors
        if not isinstance(value, Call):
            return isinstance(value, Tensor)  # from a reader that builds the tree itself
        if value.path == _USUAL:
            return True
        if numpy_objects.is_array(value):
            dtype = value.arguments[1] if value.path.endswith("._frombuffer") else value.state[-3]
            return not str(dtype.arguments[0]).startswith(tuple("OUSMm"))
        return (
            (value.path.startswith("torch.") and "._rebuild_" in value.path)
            or value.path in _VARIABLES
            or numpy_objects.is_wrapper(value)
        )

    def read(self, value: Call | Persistent | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Persistent):
            tensor: Any = self._resolve(value.reference)
        else:
            if value not in self._seen:
                self._seen[value] = self._read_call(value)
            tensor = self._seen[value]
        if not isinstance(tensor, Tensor):
            raise BadInput("is not an array of numbers")
        return tensor

    def view(self, storage: Storage, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Tensor:
        """Equal views of one storage are one tensor, and so tied. Views that merely overlap are not."""
        dtype = dtype or storage.dtype
        dtype = DTYPES[dtype].codes or dtype
        shape, strides, offset = tuple(shape), tuple(strides), offset + storage.offset
        tensor = stored_tensor(storage.region, dtype, shape, offset * DTYPES[dtype].size, strides, self._big_endian)
        if tensor.size == 0:
            return tensor
        return self._views.setdefault((storage.key, dtype, offset, shape, strides), tensor)

    def _read_call(self, call: Call) -> Tensor | None:
        if call.path == _USUAL and len(call.arguments) < 7:
            return self._view(call.arguments)
        if numpy_objects.is_array(call):
            return numpy_objects.read_array(call)
        if numpy_objects.is_wrapper(call):
            return numpy_objects.read_wrapper(call)
        function, arguments = call.path.rpartition(".")[2], call.arguments
        match function:
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _with_flags(self._view(arguments), *arguments[6:7])
            case "_rebuild_tensor_v3":
                return _with_flags(self._view(arguments, torch_dtype(arguments[6])), *arguments[7:8])
            case "_rebuild_qtensor":
                return self._quantized(self._view(arguments), *arguments[4])
            case "_rebuild_parameter":
                return self.read(arguments[0])
            case "_rebuild_parameter_with_state":
                return self._with_attributes(self.read(arguments[0]), call)
            case "Parameter" | "Variable":
                return self.read(arguments[0] if arguments else call.state[0])
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                if subclasses.is_wrapper(call):
                    return self._wrapper(call)
                return self._with_attributes(self.read(Call(arguments[0], arguments[2])), call)
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor":
                return _as_dtype(self.read(arguments[0]), torch_dtype(arguments[1]))
            case "_rebuild_sparse_tensor":
                return self._sparse(arguments[0].arguments[0], arguments[1])
        raise BadInput(_UNREADABLE.get(function, f"is made by {call.path}, which zoo does not know"))

    def _if_tensor(self, value: Any) -> Tensor | None:
        return self.read(value) if self.is_tensor(value) else None

    def _wrapper(self, call: Call) -> Tensor:
        kind, shape = call.arguments[1].path, size_of(call.arguments[2][2])
        if kind.startswith("torchao."):
            weight = subclasses.torchao_weight(call, shape, self._if_tensor)
            weight = self._views.setdefault((kind, weight.coding and weight.coding.parts), weight)
            fields = subclasses.fields_of(call)
            self.attached[weight] = [
                name for name in fields if name.startswith("act_") and self.is_tensor(fields[name])
            ]
            return weight
        if not kind.endswith(".DTensor"):
            raise BadInput(f"is a {kind}, a tensor subclass that only its own library can unpack")
        piece = subclasses.dtensor_piece(call, shape, self._if_tensor)

        def not_joined() -> Iterator[bytes]:
            raise BadInput("a DTensor is read without the shards of its other ranks")

        stream = piece.values.stream if piece.values.shape == shape else not_joined
        whole = self._views.setdefault((kind, piece.values, shape), Tensor(piece.values.dtype, shape, stream))
        self.pieces[whole] = piece
        return whole

    def _with_attributes(self, tensor: Tensor, call: Call) -> Tensor:
        """Quantizers hang scales on a parameter, where they would be lost unseen."""
        fields = subclasses.fields_of(call)
        attached = [
            str(name)
            for name, value in fields.items()
            if self.is_tensor(value) or any(map(self.is_tensor, members(value).values()))
        ]
        if attached and (DTYPES[tensor.dtype].size == 1 or "quant_state" in attached):
            raise BadInput(
                f"has {tensor.dtype} codes, and scales as its attributes ({', '.join(attached)}): save the state_dict()"
            )
        self.attached[tensor] = attached
        return tensor

    def _view(self, arguments: tuple[Any, ...], dtype: str | None = None) -> Tensor:
        storage = self._resolve(arguments[0].reference if isinstance(arguments[0], Persistent) else arguments[0])
        if not isinstance(storage, Storage):
            raise ValueError("a tensor has no storage")
        return self.view(storage, arguments[1], arguments[2], arguments[3], dtype)

    def _quantized(self, codes: Tensor, scheme: Global, scale: Any, zero_point: Any, axis: Any = None) -> Tensor:
        if "per_tensor" in scheme.path:
            scaling = Quantization.per_tensor(scale, zero_point)
        elif isinstance(scale, list):
            import numpy as np

            from zoo.checkpoints.arrays import from_array

            scaling = Quantization(from_array(np.array(scale, float)), from_array(np.array(zero_point)), axis)
        else:
            scaling = Quantization(self.read(scale), self.read(zero_point), axis)
        identity = (codes, scaling.axis, fingerprint(scaling.scale), fingerprint(scaling.zero_point))
        return self._views.setdefault(identity, codes.quantized(scaling))

    def _sparse(self, layout: str, parts: tuple[Any, ...]) -> Tensor:
        from zoo.checkpoints.arrays import csr_indices, densified

        self.densified += 1
        first, second = self.read(parts[0]), self.read(parts[1])
        if layout == "torch.sparse_coo":
            return densified(size_of(parts[2]), second, lambda: tuple(first.numpy()))
        if layout == "torch.sparse_csr" and len(first.shape) == 1:
            return densified(size_of(parts[3]), self.read(parts[2]), lambda: csr_indices(first, second))
        raise BadInput(f"has the layout {layout}: save it with .to_dense()")


def torch_dtype(dtype: Global) -> str:
    name = dtype.path.removeprefix("torch.")
    if name not in DTYPES:
        raise BadInput(f"has the unsupported type {dtype.path}")
    return name


def _as_dtype(tensor: Tensor, dtype: str) -> Tensor:
    from zoo.checkpoints.arrays import as_type

    return tensor if tensor.dtype == dtype else as_type(tensor, dtype)


def _with_flags(tensor: Tensor, flags: dict[str, bool] | None = None) -> Tensor:
    """A lazily conjugated or negated view stores the values from before that operation."""
    if not flags:
        return tensor
    from zoo.checkpoints.arrays import mapped

    if flags.get("conj"):
        tensor = mapped(tensor, tensor.dtype, lambda start, block: block.conj())
    if flags.get("neg"):
        tensor = mapped(tensor, tensor.dtype, lambda start, block: -block)
    return tensor
