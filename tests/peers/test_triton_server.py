"""The `config.pbtxt`, read with the definitions of Triton Inference Server's own client."""

import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import deploytool


@pytest.mark.parametrize(
    ("options", "platform", "batch"),
    [
        ({"dynamic": "all"}, "onnxruntime_onnx", 8),
        (
            {"dynamic": "batch", "target": "tensorrt", "outputs": "packed", "embed_preprocess": True},
            "tensorrt_plan",
            8,
        ),
        ({"dynamic": "batch", "outputs": "flat"}, "onnxruntime_onnx", 0),
        ({}, "onnxruntime_onnx", 0),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_config_describes_the_model_s_tensors(tmp_path, options, platform, batch):
    out, path = tmp_path / "out.onnx", tmp_path / "config.pbtxt"
    deploytool.export(
        "models.detector:Detector",
        out,
        weights="models/weights.pt",
        input_shape=[256],
        triton_config=path,
        **options,
    )
    config, graph = text_format.Parse(path.read_text(), model_config_pb2.ModelConfig()), onnx.load(out).graph
    assert (config.platform, config.max_batch_size, config.HasField("dynamic_batching")) == (
        platform,
        batch,
        bool(batch),
    )
    types = {
        onnx.TensorProto.FLOAT: "TYPE_FP32",
        onnx.TensorProto.INT32: "TYPE_INT32",
        onnx.TensorProto.UINT8: "TYPE_UINT8",
    }
    for listed, own in zip([*config.input, *config.output], [*graph.input, *graph.output], strict=True):
        assert (listed.name, model_config_pb2.DataType.Name(listed.data_type)) == (
            own.name,
            types[own.type.tensor_type.elem_type],
        )
        assert [-1] * bool(batch) + [*listed.dims] == [
            dim.dim_value or -1 for dim in own.type.tensor_type.shape.dim
        ]
