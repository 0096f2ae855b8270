"""An ONNX file, its weights and its inputs, checked."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from opkiln.dsl.dtypes import SUPPORTED
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.tools.models.declaring import Input, shown
from opkiln.tools.models.onnx.values import is_coded

NEWEST_OPSET = 29  # a later one may give an operator another meaning
_LARGEST_FILE = 2**31  # Protocol Buffers' limit
_NIBBLES = ("int4", "uint4")


@dataclass(frozen=True)
class Source:
    name: str
    model: Any
    folder: Path | None  # where external data lies
    opset: int

    def array(self, tensor: Any) -> np.ndarray:
        """Return the values of a `TensorProto`."""
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return numpy_helper.to_array(tensor)
        except Error:
            raise
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise ArgumentError(
                f"{self.name} is damaged: the tensor {shown(tensor.name)} cannot be read ({error})"
            ) from error

    def _external(self, tensor: Any) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        subject = f"{self.name} keeps the tensor {shown(tensor.name)} in {shown(location)}"
        if self.folder is None:
            raise ArgumentError(f"{subject}, which was not loaded; give the model's path")
        file = self._inside(self.folder / location, subject)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        count = math.prod(tensor.dims)
        size = (count + 1) // 2 if dtype.name in _NIBBLES else count * dtype.itemsize
        if not 0 <= offset <= offset + size <= file.stat().st_size:
            raise ArgumentError(f"{subject}, which is cut short")
        if int(entries.get("length", size)) != size:
            raise ValueError(f"its shape takes {size} bytes, and it has {entries['length']}")
        data = np.fromfile(file, np.uint8, size, offset=offset)
        if dtype.name not in _NIBBLES:
            return data.view(dtype).reshape(tuple(tensor.dims))
        packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _inside(self, file: Path, subject: str) -> Path:
        """Return the file that `file` leads to, which must be under the model's folder.

        A download cache links a model and its data into one other folder, which counts too.
        """
        assert self.folder is not None
        real, own = Path(os.path.realpath(file)), (self.folder / self.name).resolve().parent
        is_named_inside = Path(os.path.abspath(file)).is_relative_to(self.folder)
        if not is_named_inside or not (
            real.is_relative_to(self.folder.resolve()) or real.parent == own
        ):
            raise ArgumentError(f"{subject}, which is outside the model's folder")
        if not real.is_file():
            raise ArgumentError(f"{subject}, and there is no such file in {self.folder}")
        return real


def read(model: Any) -> Source:
    name, folder = "the model", None
    if isinstance(model, str | os.PathLike):
        path = Path(os.path.abspath(model))
        name, folder, model = path.name, path.parent, _parsed(path)
    elif not isinstance(model, onnx.ModelProto):
        raise ArgumentTypeError(
            f"model is a {type(model).__name__}; it must be a path or an onnx.ModelProto"
        )
    opset = opset_of(model)
    if not model.graph.output or not model.opset_import:
        raise ArgumentError(f"{name} is damaged, or no ONNX model: it has no outputs or no opset")
    if opset > NEWEST_OPSET:
        raise UnsupportedError(f"{name} has opset {opset}; the newest known is {NEWEST_OPSET}")
    if model.graph.sparse_initializer:
        raise UnsupportedError(f"{name} has sparse initialisers; store them as dense ones")
    return Source(name, model, folder, opset)


def opset_of(owner: Any) -> int:
    """Return the version of the standard operators in a model or a function, or 0."""
    return max((o.version for o in owner.opset_import if o.domain in ("", "ai.onnx")), default=0)


def _parsed(path: Path) -> Any:
    try:
        if path.stat().st_size >= _LARGEST_FILE:
            raise ArgumentError(f"{path.name} is no ONNX model: one has less than 2 GiB")
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ArgumentError(f"{path.name} is damaged, or no ONNX model ({error})") from error


def dtype_of(element_type: int) -> str:
    """Return opkiln's name for one of ONNX's types of element."""
    if element_type not in helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"the type of element {element_type} is not known")
    if (name := np.dtype(helper.tensor_dtype_to_np_dtype(element_type)).name) not in SUPPORTED:
        raise UnsupportedError(
            f"the dtype {TensorProto.DataType.Name(element_type)} is not supported"
        )
    return name


def coded_type(kind: Any) -> np.dtype | None:
    """Return the type of a tensor's elements, if a kernel takes their bits in a uint8 each."""
    if (element_type := kind.tensor_type.elem_type) not in helper.get_all_tensor_dtypes():
        return None
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    return dtype if is_coded(dtype) else None


def inputs_of(source: Source, shapes: Any) -> list[Input]:
    """Return the inputs that have no initialiser, with `shapes` in place of the file's."""
    graph, shapes = source.model.graph, {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise ArgumentTypeError(f"shapes is {shapes!r}; it must be a dict from names to shapes")
    fixed = {tensor.name for tensor in graph.initializer}
    declared = {x.name: x.type for x in graph.input if x.name not in fixed}
    if unknown := [name for name in shapes if name not in declared]:
        raise ArgumentError(
            f"shapes has {unknown[0]!r}; the inputs are {', '.join(map(shown, declared))}"
        )
    # A size that is given for a named axis holds for every input that has the name.
    given: dict[str, Any] = {}
    for name, shape in shapes.items():
        kind = declared[name].tensor_type
        if not isinstance(shape, list | tuple):
            raise ArgumentTypeError(f"shapes[{name!r}] is {shape!r}; it must be a tuple of extents")
        if kind.HasField("shape") and len(shape) != len(kind.shape.dim):
            rank = len(kind.shape.dim)
            raise ArgumentError(f"shapes[{name!r}] is {shape!r}; that input has rank {rank}")
        given |= {d.dim_param: n for d, n in zip(kind.shape.dim, shape, strict=False)}
    return [_input(name, kind, shapes.get(name), given) for name, kind in declared.items()]


def _input(name: str, kind: Any, shape: Any, given: Mapping[str, Any]) -> Input:
    if not kind.HasField("tensor_type"):
        raise UnsupportedError(f"the input {shown(name)} is no tensor")
    try:
        dtype = "uint8" if coded_type(kind) is not None else dtype_of(kind.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the input {shown(name)}: {error}") from None
    if shape is None and not kind.tensor_type.HasField("shape"):
        raise ArgumentError(f"the input {shown(name)} has no shape in the file; give it in shapes")

    def extent(axis: int, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in ("", "?"):
            return f"{shown(name)}_{axis}"
        return given.get(dim.dim_param, shown(dim.dim_param))

    own = (extent(*pair) for pair in enumerate(kind.tensor_type.shape.dim))
    return Input(name, tuple(own if shape is None else shape), dtype)
