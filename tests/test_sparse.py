"""A sparse head gives the boxes of the dense one, wherever the candidates lie."""

from functools import reduce

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import deploytool
from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.outputs import read_final
from deploytool.boxes.suppress import postprocess
from deploytool.boxes.table import joined
from deploytool.compare.matching import match
from deploytool.compare.validity import is_valid_suppression
from deploytool.graph.sparse.maps import SparseMaps
from deploytool.graph.strip import sparse_head_in
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import REORDERED
from tests.builders import edited, to_onnx
from tests.heads import METHODS
from tests.test_conformance import OPTIONS

HEIGHT, WIDTH, STRIDES, CLASSES, WIDE = 96, 160, (4, 8), 3, 40
EXAMPLE = torch.zeros(1, 3, HEIGHT, WIDTH)


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


class Gated(nn.Module):
    """Every cell depends on the whole map."""

    def forward(self, features):
        return features * features.mean((2, 3), keepdim=True).sigmoid()


def conv(kernel=3, **options):
    return nn.Conv2d(WIDE, WIDE, kernel, **{"padding": kernel // 2} | options)


def normalised():
    layer = nn.BatchNorm2d(WIDE)
    layer.running_mean.normal_()
    return layer


# Each with how many of its convolutions can run sparsely.
BRANCHES = {
    "plain": (lambda: [conv(), nn.SiLU(), conv(), nn.SiLU()], 2),
    "depthwise": (
        lambda: [conv(5, groups=WIDE), nn.ReLU6(), conv(1), nn.Hardswish(), conv(5, groups=WIDE), conv()],
        3,
    ),
    "dilated": (
        lambda: [conv(padding=2, dilation=2, bias=False), nn.PReLU(WIDE), conv(1), nn.LeakyReLU()],
        2,
    ),
    "oblong": (lambda: [nn.Conv2d(WIDE, WIDE, (1, 5), padding=(0, 2)), nn.ReLU(), normalised(), conv()], 2),
    "residual": (lambda: [Residual(conv(), nn.Tanh(), conv()), nn.ReLU()], 2),
    "squeeze": (lambda: [conv(), Gated(), conv()], 1),
    "grouped": (lambda: [conv(), conv(groups=2), conv()], 1),
    "reflected": (lambda: [conv(), conv(padding_mode="reflect"), conv()], 1),
}


class Lit(nn.Module):
    """A YOLOv8-like head whose candidates are the cells that the test lights up, in their colours."""

    def __init__(self, branch, finish):
        super().__init__()
        torch.manual_seed(0)
        self.stems = nn.ModuleList(nn.Conv2d(3, WIDE, stride, stride) for stride in STRIDES)
        self.boxes = nn.ModuleList(
            nn.Sequential(*BRANCHES[branch][0](), nn.Conv2d(WIDE, 4 * 4 + 6, 1)) for _ in STRIDES
        )
        self.classes = nn.ModuleList(nn.Conv2d(3, CLASSES, stride, stride) for stride in STRIDES)
        self.finish = finish
        with torch.no_grad():
            for layer, stride in zip(self.classes, STRIDES, strict=True):
                layer.weight.copy_(torch.eye(3)[..., None, None] * 20 / stride**2)
                layer.bias.fill_(-16)

    def forward(self, images):
        boxes = [branch(stem(images)) * 4 for stem, branch in zip(self.stems, self.boxes, strict=True)]
        return self.finish(boxes, [layer(images) for layer in self.classes])


def decoded(boxes, logits):
    cells = torch.cat(
        [
            torch.tensor(
                [(x + 0.5, y + 0.5, stride) for y, x in np.ndindex(HEIGHT // stride, WIDTH // stride)]
            )
            for stride in STRIDES
        ]
    ).T
    bins, points = torch.cat([each.flatten(2) for each in boxes], 2).split([16, 6], 1)
    weights = bins.reshape(bins.shape[0], 4, 4, -1).permute(0, 3, 1, 2).softmax(3)
    near, far = (weights @ torch.arange(4.0)).transpose(1, 2).chunk(2, 1)
    points = (points.reshape(bins.shape[0], 3, 2, -1) + cells[:2]) * cells[2]
    scores = torch.cat([each.flatten(2) for each in logits], 2).sigmoid()
    return torch.cat(
        [(cells[:2] + (far - near) / 2) * cells[2], (near + far) * cells[2], scores, points.flatten(1, 2)], 1
    )


def as_maps(boxes, logits):
    return [
        *(each[:, :16].permute(0, 2, 3, 1) for each in boxes),
        *(each.permute(0, 2, 3, 1) for each in logits),
    ]


def with_anchors(boxes, logits):
    """Two anchors a cell, behind an objectness."""
    levels = []
    for box, logit in zip(boxes, logits, strict=True):
        anchors = [
            torch.cat([box[:, 7 * each : 7 * each + 4], logit[:, each : each + 1], box[:, 16:19]], 1)
            for each in (0, 1)
        ]
        levels.append(torch.cat(anchors, 1))
    return levels


FORMS = {
    "decoded": (decoded, {"head": "yolov8-pose"}),
    "maps": (as_maps, {"head": "yolov8-levels"}),
    "anchors": (with_anchors, {"head": "yolov5-levels", "anchors": "8,8 9,14; 20,20 30,16"}),
}


def lit(*cells):
    """Noise, with those cells of the finest level lit in some colour."""
    rng = np.random.default_rng(len(cells))
    image = rng.uniform(0, 0.3, (3, HEIGHT, WIDTH)).astype(np.float32)
    for y, x in cells:
        image[:, 4 * y : 4 * y + 4, 4 * x : 4 * x + 4] = rng.uniform(0.8, 1, (3, 1, 1))
    return image


ROWS, COLUMNS = HEIGHT // 4, WIDTH // 4
CORNERS = lit(*((y, x) for y in (0, 1, ROWS - 2, ROWS - 1) for x in (0, 1, COLUMNS - 2, COLUMNS - 1)))
BORDERS = lit(
    (0, 9), (ROWS - 1, 30), (7, 0), (8, COLUMNS - 1), (9, 0), (12, 20), (12, 21), (13, 20), (13, 21)
)
NONE, ALL = lit(), lit(*np.ndindex(ROWS, COLUMNS))
BATCHES = [[CORNERS], [NONE], [BORDERS, NONE, CORNERS], [ALL], [NONE, ALL]]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    made = {}

    def make(branch="plain", form="decoded", opset=17):
        if (key := (branch, form, opset)) not in made:
            path, network = tmp_path_factory.mktemp("lit") / "m.onnx", Lit(branch, FORMS[form][0])
            made[key] = to_onnx(network, path, EXAMPLE, opset, dynamic_axes={"images": {0: "n"}})
        return made[key]

    return make


def showing_its_choice(path):
    model = onnx.load(path)
    choice = model.graph.node[sparse_head_in(model)].input[0]
    model.graph.output.append(onnx.helper.make_tensor_value_info(choice, onnx.TensorProto.BOOL, []))
    return OnnxModel("sparse", model)


def assert_exact(source, done):
    """Gives, for each batch, whether it took the sparse path."""
    network, sparse = OnnxModel.load(source), showing_its_choice(done.path)
    head, spec, paths = done.contract.head, done.contract.suppression, []
    for batch in map(np.stack, BATCHES):
        outputs = sparse.run(batch)
        paths.append(bool(outputs[sparse.outputs[-1].name]))
        images = decode_batch(joined(network.run(batch), head, NUMPY), head, (HEIGHT, WIDTH))
        for result, anchors in zip(read_final(outputs, len(batch)), images, strict=True):
            actual, expected = result.detections, postprocess(anchors, spec)
            pairs = match(expected, actual, REORDERED)
            assert not result.defects()
            assert len(pairs.iou) == len(expected) == len(actual) or is_valid_suppression(
                actual, anchors, spec, REORDERED
            )
            for name, values in expected[pairs.expected].extras.items():
                np.testing.assert_allclose(actual.extras[name][pairs.actual], values, atol=1e-3)
    return paths


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize(("form", "opset"), [("decoded", 17), ("maps", 11), ("anchors", 18)])
@pytest.mark.slow
def test_corners_borders_none_and_all(model_of, tmp_path, branch, form, opset):
    source = model_of(branch, form, opset)
    done = deploytool.export(source, tmp_path / "out.onnx", nms="none", max_det=3000, **FORMS[form][1])
    assert done.not_optimized is None
    assert done.optimized.convolutions == (BRANCHES[branch][1] + 1) * len(STRIDES)
    onnx.checker.check_model(done.path, full_check=True)
    assert assert_exact(source, done) == [True, True, True, False, False]


@pytest.mark.parametrize(("method", "options"), [*zip(METHODS[:4] * 3, OPTIONS, strict=True)], ids=str)
def test_every_option_conforms(model_of, tmp_path, method, options):
    idle = Suppression(nms=method).idle_fields()
    options = {name: value for name, value in options.items() if name not in idle}
    done = deploytool.export(model_of(), tmp_path / "out.onnx", head="yolov8-pose", nms=method, **options)
    assert any(assert_exact(model_of(), done)) == (options.get("conf") != 0)


def test_a_score_just_above_the_threshold_is_kept(model_of, tmp_path):
    best = OnnxModel.load(model_of()).run(BORDERS[None]).popitem()[1][0, 4:7].max()
    for conf, boxes in ((best * (1 - 1e-6), 1), (best * (1 + 1e-6), 0)):
        out = deploytool.export(model_of(), tmp_path / "out.onnx", head="yolov8-pose", conf=float(conf)).path
        assert OnnxModel.load(out).run(BORDERS[None])["num_dets"] == boxes


def test_an_image_of_nan_harms_no_other(model_of, tmp_path):
    sparse = showing_its_choice(deploytool.export(model_of(), tmp_path / "out.onnx", head="yolov8-pose").path)
    broken = CORNERS.copy()
    broken[:, -1, :] = np.nan
    alone, beside = sparse.run(CORNERS[None]), sparse.run(np.stack([broken, CORNERS]))
    assert beside[sparse.outputs[-1].name]
    np.testing.assert_allclose(beside["det_boxes"][1], alone["det_boxes"][0], atol=1e-3)


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda head: torch.cat([head[:, :4], head[:, 4:7].roll(1, 2), head[:, 7:]], 1), "several cells"),
        (lambda head: torch.cat([head[:, :4] + head[:, :4].flip(2) * 0, head[:, 4:]], 1), "mixes cells"),
        (lambda head: torch.cat([head[:, :4], head[:, 4:7] ** 0.5, head[:, 7:]], 1), "pass through Pow"),
        (lambda head: torch.cat([head[:, :4].cumsum(1), head[:, 4:]], 1), "through the CumSum"),
        (lambda head: head.flip(0), "across the batch"),
    ],
    ids=["shifted", "mixed", "rescored", "unknown", "batch"],
)
def test_what_cannot_be_proved_stays_dense_and_says_why(cli, tmp_path, finish, reason):
    model = to_onnx(Lit("plain", lambda *maps: finish(decoded(*maps))), tmp_path / "m.onnx", EXAMPLE)
    done = cli("export", model, "-o", tmp_path / "out.onnx", "--head", "yolov8-pose")
    assert (done.status, reason in done.out) == (0, True)


@pytest.mark.parametrize("flags", [["--no-optimize"], ["--target", "portable"]])
def test_it_is_off_when_asked_and_on_fixed_shapes(cli, model_of, tmp_path, flags):
    done = cli(
        "export", model_of(), "-o", tmp_path / "out.onnx", "--head", "yolov8-pose", *flags, "--json"
    ).json
    assert (done["optimized"], flags[0] in done["not_optimized"]) == (None, True)
    assert sparse_head_in(onnx.load(tmp_path / "out.onnx")) is None


def test_a_sparse_head_that_fails_its_check_is_not_written(model_of, tmp_path, monkeypatch):
    around = SparseMaps._around
    monkeypatch.setattr(
        SparseMaps, "_around", lambda maps, margin, offsets: around(maps, margin, offsets[::-1])
    )
    done = deploytool.export(model_of(), tmp_path / "out.onnx", head="yolov8-pose")
    assert (done.optimized, "failed its check" in done.not_optimized) == (None, True)
    assert sparse_head_in(onnx.load(done.path)) is None


class Halved(nn.Module):
    """A block as YOLOv8's start. A `shared` one also uses what it splits."""

    def __init__(self, widths, shared):
        super().__init__()
        self.widths, self.shared = widths, shared
        self.first, self.last = nn.Conv2d(WIDE, sum(widths), 3, padding=1), nn.Conv2d(sum(widths), WIDE, 1)

    def forward(self, features):
        whole = nn.functional.silu(self.first(features))
        return self.last(torch.cat(whole.split(self.widths, 1)[::-1], 1) + (whole if self.shared else 0))


@pytest.mark.parametrize(
    ("widths", "shared", "folded"), [([16, 32], False, 2), ([16, 32], True, 0), ([8, 40], False, 0)]
)
def test_a_split_is_folded_into_its_convolution(tmp_path, widths, shared, folded):
    network = Lit("plain", decoded)
    network.stems = nn.ModuleList(nn.Sequential(stem, Halved(widths, shared)) for stem in network.stems)
    source = to_onnx(network, tmp_path / "m.onnx", EXAMPLE, dynamic_axes={"images": {0: "n"}})
    done = deploytool.export(source, tmp_path / "out.onnx", head="yolov8-pose")
    assert (done.optimized.splits, any(assert_exact(source, done))) == (folded, True)


@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_the_gate_fails_a_fault_in_either_path(raw, scenes, tmp_path, branch):
    def spoil(model):
        (body,) = (
            each.g for each in model.graph.node[sparse_head_in(model)].attribute if each.name == branch
        )
        for tensor in (
            each for each in body.initializer if each.data_type == 1 and np.prod(each.dims) > 5000
        ):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) / 2, tensor.name))

    out = deploytool.export(raw, tmp_path / "out.onnx").path
    deploytool.record(edited(out, out, spoil), scenes, tmp_path / "out.rec")
    for comparison in deploytool.verify(raw, [out, tmp_path / "out.rec"], scenes).comparisons:
        assert "paths-differ" in {finding.code for finding in comparison.findings}
        assert ([cause.code for cause in comparison.diagnosis], comparison.fault_in) == (["one-path"], ())


@pytest.mark.parametrize(
    "shift",
    [lambda images: (images > 0.99).nonzero().shape[0] / 1000, lambda images: images.shape[0] // 4],
    ids=["a count of pixels", "the batch size"],
)
def test_a_size_that_can_change_is_not_taken_for_a_constant(tmp_path, shift):
    class Shifted(Lit):
        def forward(self, images):
            head = super().forward(images)
            return torch.cat([head[:, :2] + shift(images), head[:, 2:]], 1)

    model = to_onnx(
        Shifted("plain", decoded), tmp_path / "m.onnx", EXAMPLE, dynamic_axes={"images": {0: "n"}}
    )
    assert deploytool.export(model, tmp_path / "out.onnx", head="yolov8-pose").optimized is None


def test_a_graph_too_deep_to_trace_stays_dense(tmp_path):
    def deep(*maps):
        head = decoded(*maps)
        return torch.cat([reduce(lambda boxes, _: boxes + 0.001, range(600), head[:, :4]), head[:, 4:]], 1)

    done = deploytool.export(
        to_onnx(Lit("plain", deep), tmp_path / "m.onnx", EXAMPLE), tmp_path / "out.onnx", head="yolov8-pose"
    )
    assert "could not be traced" in done.not_optimized


def test_the_network_comes_back_whole(model_of, tmp_path):
    out = deploytool.export(model_of(), tmp_path / "out.onnx", head="yolov8-pose").path
    deploytool.export(out, tmp_path / "raw.onnx", strip=True)
    before, after = (OnnxModel.load(path) for path in (model_of(), tmp_path / "raw.onnx"))
    assert sorted(node.name for node in before.proto.graph.node) == sorted(
        node.name for node in after.proto.graph.node
    )
    np.testing.assert_equal(*(dict(each.run(probe_tensor(EXAMPLE.shape))) for each in (before, after)))
    assert not deploytool.inspect(out).findings
