"""Trying the batch and the image size that a network declares free, and fixing those that do not work."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import channels_first
from deploytool.boxes.geometry import Floats, blocks
from deploytool.boxes.table import joined
from deploytool.errors import InputError
from deploytool.graph.shapes import fix_axes
from deploytool.heads.fitting import Fit, Fitter
from deploytool.heads.probe import InputShape, photo_like, probe_tensor
from deploytool.heads.sets import MOST_QUERIES
from deploytool.heads.survey import Survey
from deploytool.release.conversion import resized_shapes
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import bracketed

PROBED_BATCH = 3  # two would not show an index that wraps around
# How far an image may move in a batch, as a share of how far the probe's images lie apart.
EXACT_SHARE, NOISY_SHARE = 0.01, 0.5
LAST_BITS = 1e-6
ANCHOR_DENSITY_SLACK = 0.2  # maps are rounded to whole cells
REACH_QUANTILE, REACH_SLACK = 0.99, 0.25


@dataclass(frozen=True)
class Faults:
    """Why the free batch and the free image size do not work. Each is None if it works or is not free."""

    batch: str | None
    size: str | None

    def warnings(self, shape: InputShape) -> Iterator[str]:
        if self.batch:
            yield f"the batch is now fixed at {shape.dims[0]}: it was declared free, but {self.batch}"
        if self.size:
            size = "x".join(map(str, shape.dims[2:]))
            yield f"the image size is now fixed at {size}: it was declared free, but {self.size}"


@dataclass(frozen=True, eq=False)
class _Coverage:
    """How a head covers an image of one size."""

    anchors: int
    reach: Floats  # the x and the y that nearly all its boxes' centres stay under
    sides: Floats  # the image's width and height


def try_free_axes(network: Model, head: Head, shape: InputShape, preprocess: Preprocess) -> Faults:
    """Runs the network at another batch and at other sizes. One that declares neither free is not run."""
    free_batch = bool(network.image_shape) and network.fixed_batch is None
    return Faults(
        _batch_fault(network, head, shape, preprocess) if free_batch else None,
        _size_fault(network, head, shape, preprocess),
    )


def with_faulty_axes_fixed(network: OnnxModel, surveyed: Survey, head: Head, faults: Faults) -> OnnxModel:
    """Returns the network with those axes fixed as they were surveyed. Its graph is changed in place."""
    fixed_size = bool(faults.size) or all(isinstance(side, int) for side in network.image_shape[1:])
    inputs = network.feed(probe_tensor(surveyed.shape.dims))
    outputs = {name: surveyed.probed[name] for name in head.output_names}
    # In an output without a batch axis, the first one counts the anchors.
    tensors = inputs | outputs if head.is_batched or fixed_size else inputs
    sizes = {
        name: [
            size if (fixed_size if axis else faults.batch) else None for axis, size in enumerate(tensor.shape)
        ]
        for name, tensor in tensors.items()
    }
    fix_axes(network.proto, sizes)
    return OnnxModel(network.label, network.proto, network.files)


def _batch_fault(network: Model, head: Head, shape: InputShape, preprocess: Preprocess) -> str | None:
    if not head.is_batched:
        return "its outputs have no axis for it"
    images = photo_like((PROBED_BATCH, *shape.dims[1:]), preprocess)
    try:
        together = _parts(network, head, images)
        alone = [_parts(network, head, image[None]) for image in images]
    except InputError:
        return f"it does not run on both 1 and {PROBED_BATCH} images"
    # Dynamic quantisation takes its scales from the whole batch, and a TopK picks among near ties.
    share = EXACT_SHARE if network.precision == "fp32" and not head.one_to_one else NOISY_SHARE
    for index, actual in enumerate(together):
        expected = [image for parts in alone for image in parts[index]]
        if len(actual) != PROBED_BATCH or [image.shape for image in expected] != [actual[0].shape] * len(
            actual
        ):
            return f"a batch of {PROBED_BATCH} does not give one head for each image"
        contrast = np.mean(list(map(_mean_gap, expected, [*expected[1:], expected[0]])))
        slack = share * contrast + LAST_BITS * (1 + np.mean([_mean_gap(image, 0) for image in expected]))
        if any(gap > slack for gap in map(_mean_gap, actual, expected)):
            return f"an image in a batch of {PROBED_BATCH} gives other results than it does alone"
    return None


def _parts(network: Model, head: Head, images: Floats) -> list[Floats]:
    """Runs the network, and returns its boxes, scores and extras apart, since their scales differ."""
    outputs = network.run(images)
    try:
        table = channels_first(joined(outputs, head, NUMPY), head)
    except (ValueError, IndexError):  # the outputs disagree about the batch
        return [np.empty((0, 0), np.float32)] * (len(head.widths) + bool(head.prototypes))
    table = np.sort(table, axis=2) if head.one_to_one else table
    parts = [table[:, head.span(role)] for role in head.widths]
    parts += [outputs[head.prototypes].astype(np.float32)] if head.prototypes else []
    return parts


def _mean_gap(first: Floats, second: Floats | float) -> float:
    """Returns the mean absolute difference. A value that is not finite counts as 0."""
    pair, total = np.broadcast_arrays(first, np.asarray(second, np.float32)), 0.0
    for rows in blocks(len(first), first.size // len(first)):
        ours, theirs = (np.where(np.isfinite(side[rows]), side[rows], 0) for side in pair)
        total += float(np.abs(ours - theirs).sum())
    return total / first.size


def _size_fault(network: Model, head: Head, shape: InputShape, preprocess: Preprocess) -> str | None:
    if not (others := resized_shapes(network, shape)):
        return None
    coverages = {}
    for dims in (shape.dims, *others):
        try:
            outputs = network.run(photo_like(dims, preprocess))
        except InputError:
            return f"it fails on an input of {bracketed(dims)}"
        if not (fit := next(Fitter(outputs, (dims[2], dims[3]), dims[0]).fits(head), None)):
            return f"on an input of {bracketed(dims)} its outputs do not fit its head"
        coverages[dims] = _Coverage(fit.anchors, _reach(fit), np.array(dims[:1:-1], np.float32))
        del outputs, fit  # the next run needs the room
    usual = coverages.pop(shape.dims)
    # Queries, or a resize inside the network, give as many rows at every size.
    constant_rows = all(coverage.anchors == usual.anchors for coverage in coverages.values())
    few_queries = constant_rows and usual.anchors <= MOST_QUERIES
    if head.has_grid or head.one_to_one or few_queries:
        return None
    for dims, coverage in coverages.items():
        if not (constant_rows or _anchors_follow(usual, coverage)):
            return f"on an input of {bracketed(dims)} its {coverage.anchors} anchors do not cover the image"
        if not _boxes_follow(usual, coverage):
            return f"on an input of {bracketed(dims)} its boxes do not follow the size"
    return None


def _anchors_follow(usual: _Coverage, resized: _Coverage) -> bool:
    """Tells whether there are about as many anchors for each pixel as at the usual size."""
    before, after = (coverage.anchors / coverage.sides.prod() for coverage in (usual, resized))
    return bool(abs(after / before - 1) <= ANCHOR_DENSITY_SLACK)


def _boxes_follow(usual: _Coverage, resized: _Coverage) -> bool:
    """Tells whether boxes that reach the far edges of the usual image also reach those of a larger one."""
    growth, share = resized.sides - usual.sides, usual.reach / usual.sides
    shortfall = share * resized.sides - resized.reach
    telling = (growth > 0) & (np.abs(share - 1) < REACH_SLACK)
    return not (telling & (shortfall > growth / 2)).any()


def _reach(fit: Fit) -> Floats:
    boxes = np.nan_to_num(fit.decoded.boxes_xyxy, posinf=0, neginf=0)
    return np.asarray(np.quantile(boxes[:, :2] / 2 + boxes[:, 2:] / 2, REACH_QUANTILE, axis=0))
