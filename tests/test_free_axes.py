"""`export` leaves a batch or an image size free only if it works."""

import onnx
import pytest
import torch

import deploytool
from tests.builders import EXAMPLE, Then, edited, to_onnx, trained

FREE = {0: "n", 2: "h", 3: "w"}
ANCHORS = 1344  # at 256 pixels square


class Resizing(torch.nn.Module):
    """The detector at 256 pixels whatever it is given, with boxes that are scaled back or not."""

    def __init__(self, scales_back):
        super().__init__()
        self.detector, self.scales_back = trained(), scales_back

    def forward(self, images):
        head = self.detector(torch.nn.functional.interpolate(images, (256, 256)))
        sides = [images.shape[3], images.shape[2]] * 2 if self.scales_back else [256] * 4
        boxes = [head[:, [channel]] * side / 256 for channel, side in enumerate(sides)]
        return torch.cat([*boxes, head[:, 4:]], 1)


def baked_grid(head):
    return head + torch.zeros(ANCHORS)


def clipped(head):
    return head.clamp(max=256)


def first_anchors(head):
    return head[:, :, :ANCHORS]


def wrapping_batch(head):
    return head[torch.arange(head.shape[0]) % 2]


def mixing_scores(head):
    return torch.cat([head[:, :4], 0.9 * head[:, 4:] + 0.1 * head[:, 4:].mean(0)], 1)


MODELS = {
    "sound": (trained, ("n", 3, "h", "w")),
    "a baked grid": (lambda: Then(baked_grid), ("n", 3, 256, 256)),
    "clipped boxes": (lambda: Then(clipped), ("n", 3, 256, 256)),
    "a baked anchor count": (lambda: Then(first_anchors), ("n", 3, 256, 256)),
    "boxes of a resized image": (lambda: Resizing(False), ("n", 3, 256, 256)),
    "boxes that are scaled back": (lambda: Resizing(True), ("n", 3, "h", "w")),
    "the first image only": (lambda: Then(lambda head: head[:1]), (1, 3, "h", "w")),
    "a batch that wraps": (lambda: Then(wrapping_batch), (1, 3, "h", "w")),
    "images that mix": (lambda: Then(mixing_scores), (1, 3, "h", "w")),
    "a baked reshape": (lambda: Then(lambda head: head.reshape(1, 7, ANCHORS)), (1, 3, 256, 256)),
}


def source_of(module, tmp_path, axes=FREE):
    return to_onnx(module, tmp_path / "m.onnx", dynamic_axes={"images": axes})


@pytest.mark.parametrize("name", MODELS)
def test_only_what_works_stays_free(tmp_path, name):
    make, shape = MODELS[name]
    done = deploytool.export(source_of(make(), tmp_path), tmp_path / "out.onnx", input_shape=[256])
    assert (done.input.shape, done.outputs[1].shape[0]) == (shape, shape[0])
    warnings = " ".join(done.warnings)
    assert ("batch is now fixed at 1" in warnings) == (shape[0] == 1)
    assert ("size is now fixed at 256x256" in warnings) == (shape[2] == 256)


@pytest.mark.parametrize(("make", "width"), [(trained, "w"), (lambda: Then(baked_grid), 256)])
def test_one_free_side(tmp_path, make, width):
    done = deploytool.export(source_of(make(), tmp_path, {3: "w"}), tmp_path / "out.onnx", input_shape=[256])
    assert done.input.shape == (1, 3, 256, width)
    assert ((1, 3, 256, 384) in done.checked_shapes) == (width == "w")


def test_a_size_that_is_fixed_lets_the_head_be_sparse(raw, scenes, tmp_path):
    def declared_free(model):
        model.graph.input[0].CopyFrom(
            onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["n", 3, "h", "w"])
        )

    baked = Then(lambda head: head.reshape(1, 7, ANCHORS))
    source = edited(to_onnx(baked, tmp_path / "m.onnx", EXAMPLE), tmp_path / "m.onnx", declared_free)
    done = deploytool.export(source, tmp_path / "out.onnx", input_shape=[256])
    assert (done.input.shape, done.not_optimized) == ((1, 3, 256, 256), None)
    assert deploytool.verify(raw, done.path, scenes).passed


@pytest.mark.parametrize(("tail", "axis"), [(clipped, "image size"), (wrapping_batch, "batch")])
def test_what_dynamic_asks_for_is_not_fixed(cli, tmp_path, tail, axis):
    source, out = source_of(Then(tail), tmp_path), tmp_path / "out.onnx"
    outcome = cli("export", source, "-o", out, "--input-shape", 256, "--dynamic", "all")
    assert outcome.refused(f"cannot keep the {axis}", status=1)
    assert not out.exists()


def test_a_model_that_fails_at_the_assumed_size(cli, tmp_path):
    outcome = cli("export", source_of(Then(baked_grid), tmp_path), "-o", tmp_path / "out.onnx")
    assert outcome.refused("assumed [1,3,640,640]", "--input-shape")
