"""A stand-in for a GPU and for TensorRT's runtime, under the real Polygraphy.

Its plans are ONNX models, which ONNX Runtime runs. It tests our side of the calls, and not TensorRT.
"""

import ctypes
import json
import types
from importlib.machinery import ModuleSpec

import numpy as np
import onnx
import pytest

from deploytool.runtimes.ort import OnnxModel

real = pytest.importorskip("tensorrt_rtx")  # for its enumerations and base classes
TYPES = {"float32": real.float32, "float16": real.float16, "int32": real.int32}


def plan_of(model, *profile):
    return b"ftrt" + json.dumps(profile).encode() + b"\n" + model.SerializeToString()


class Engine:
    weight_streaming_budget_v2 = streamable_weights_size = 0

    def __init__(self, plan):
        profile, _, content = plan[4:].partition(b"\n")
        self.profile, self.model = (
            json.loads(profile),
            OnnxModel("plan", onnx.load_from_string(content), allow_emulated=True),
        )
        self.tensors = {each.name: each for each in (*self.model.inputs, *self.model.outputs)}
        self.num_io_tensors = len(self.tensors)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name == self.model.input.name else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return TYPES[self.tensors[name].dtype]

    def get_tensor_shape(self, name):
        return tuple(size if isinstance(size, int) else -1 for size in self.tensors[name].shape)

    def get_tensor_profile_shape(self, _name, _index):
        return self.profile

    def get_tensor_format(self, *_):
        return real.TensorFormat.LINEAR

    def is_shape_inference_io(self, _name):
        return False

    def create_execution_context(self):
        return Context(self)


class Context:
    active_optimization_profile = 0

    def __init__(self, engine):
        self.engine, self.address = engine, None
        self.shape = engine.get_tensor_shape(engine.model.input.name)

    def get_tensor_shape(self, _name):
        return self.shape

    def set_input_shape(self, _name, shape):
        self.shape = shape
        low, _, high = self.engine.profile
        return bool((np.clip(shape, low, high) == shape).all())

    def get_tensor_address(self, _name):
        return self.address

    def set_tensor_address(self, _name, address):
        self.address = address
        return True

    def set_output_allocator(self, _name, allocator):
        self.allocator = allocator
        return True

    def execute_async_v3(self, _stream):
        tensor = np.empty(self.shape, self.engine.model.input.dtype)
        ctypes.memmove(tensor.ctypes.data, self.address, tensor.nbytes)
        for name, output in self.engine.model.run(tensor).items():
            address = self.allocator.reallocate_output(name, 0, output.nbytes, 1)
            ctypes.memmove(address, output.ctypes.data, output.nbytes)
            self.allocator.notify_shape(name, output.shape)
        return True


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        if plan.startswith(b"ftrt["):
            return Engine(plan)
        return self.logger.log(real.Logger.ERROR, "The engine plan file is not compatible")


class Cuda:
    def __init__(self):
        self.memory = {}

    def malloc(self, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, address):
        self.memory.pop(address, None)

    def memcpy(self, dst, src, nbytes, kind, stream_ptr=None):
        ctypes.memmove(dst, src, nbytes)

    def create_stream(self):
        return 1

    def stream_synchronize(self, _stream):
        pass

    destroy_stream = stream_synchronize


tensorrt = types.ModuleType("tensorrt")
vars(tensorrt).update(vars(real), __name__="tensorrt", __spec__=ModuleSpec("tensorrt", None))
vars(tensorrt).update(__version__="10.9.0", Runtime=Runtime, ICudaEngine=Engine)
