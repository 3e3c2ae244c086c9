"""The trained reference detector, made to answer in the layouts of other makers.

Each layout is written here as its maker encodes a box, which is the inverse of what deploytool does. So the
boxes that must come out are the detector's own.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from tests.builders import trained

STRIDES = (8, 16, 32)
ANCHORS = [
    [(14, 20), (30, 26), (60, 60)],
    [(30, 44), (64, 50), (120, 120)],
    [(70, 90), (130, 110), (240, 240)],
]
ANCHORS_FLAG = "; ".join(" ".join(f"{w},{h}" for w, h in level) for level in ANCHORS)


def cat(*parts):
    return torch.cat(parts, 1)


def last(tensor):
    return tensor.transpose(1, 2)


def logit(probability):
    return (probability.clamp(1e-9, 1 - 1e-6) / (1 - probability.clamp(1e-9, 1 - 1e-6))).log()


@dataclass
class Seen:
    """What the detector makes of a batch. Everything is [B,channels,N]."""

    images: torch.Tensor
    prediction: object

    def __getattr__(self, name):
        return getattr(self.prediction, name)

    @cached_property
    def image(self):
        return (self.centres.amax(1, keepdim=True) + STRIDES[0] / 2).repeat(2, 1)

    @property
    def scores(self):
        return self.class_logits.sigmoid()

    @property
    def best(self):
        return self.scores.amax(1, keepdim=True)

    @property
    def middle(self):
        return (self.boxes_xyxy[:, :2] + self.boxes_xyxy[:, 2:]) / 2

    @property
    def size(self):
        return self.boxes_xyxy[:, 2:] - self.boxes_xyxy[:, :2]

    @property
    def cxcywh(self):
        return cat(self.middle, self.size)

    @property
    def corner(self):
        """Of each cell, in pixels."""
        return self.centres - self.strides / 2

    @property
    def conditional(self):
        """Given an objectness of `best`."""
        return (self.scores + 1e-12) / (self.best + 1e-12)

    @property
    def with_background(self):
        total = self.scores.sum(1, keepdim=True)
        return cat(1 - total.clamp(max=1), self.scores / total.clamp(min=1))

    @property
    def offsets(self):
        return cat((self.middle - self.corner) / self.strides, (self.size / self.strides).log())

    def distances(self, origin):
        return cat(origin - self.boxes_xyxy[:, :2], self.boxes_xyxy[:, 2:] - origin)

    def bins(self, count):
        """Its own eight, and more that are never taken."""
        return functional.pad(self.bin_logits, (0, 0, 0, count - 8), value=-30.0).flatten(1, 2)

    def points(self, count=5):
        """[B,count,2,N], somewhere in each box."""
        places = torch.tensor([[math.cos(turn), math.sin(turn)] for turn in range(count)])[:, :, None]
        return self.middle[:, None] + 0.4 * places * self.size[:, None]

    @property
    def pose(self):
        seen = (self.size[:, None, :1] / 40 - torch.arange(5)[:, None, None] / 3).sigmoid()
        return torch.cat([self.points(), seen], 2).flatten(1, 2)

    @property
    def angle(self):
        return (self.middle[:, :1] / 150 - 0.6).clamp(-0.7, 2.3)

    @property
    def turned(self):
        """As the model's own decoding has a Sin and a Cos."""
        return self.cxcywh + 0 * (self.angle.sin() + self.angle.cos())

    @property
    def coefficients(self):
        return cat(self.scores - 0.3, self.size / 50, self.best * 0 - 0.4)

    @property
    def prototypes(self):
        small = functional.avg_pool2d(self.images, 4)
        return cat(small, 1 - small[:, :2], small[:, :1] * 0 + 1)

    def maps(self, table):
        shapes = [(self.images.shape[2] // stride, self.images.shape[3] // stride) for stride in STRIDES]
        parts = table.split([rows * columns for rows, columns in shapes], 2)
        return [part.reshape(part.shape[0], -1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def lists(self, table):
        return [last(level.flatten(2)) for level in self.maps(table)]

    def twice_per_cell(self, table, second):
        return torch.stack([table, table * 0 + second], 3).flatten(2)

    def on_anchors(self, activation):
        """[B,3,H,W,5+C] per level, with the box on the largest anchor. Centres stay near their cells."""
        levels = []
        table = cat(self.offsets[:, :2].clamp(-0.45, 1.45), self.size, self.best, self.conditional)
        for level, anchors in zip(self.maps(table), ANCHORS, strict=True):
            width_and_height = torch.tensor(anchors[2])[:, None, None]
            own = cat((level[:, :2] + 0.5) / 2, (level[:, 2:4] / width_and_height).sqrt() / 2, level[:, 4:])
            unused = cat(own[:, :4], own[:, 4:5] * 0 + 1e-5, own[:, 5:])
            levels.append(activation(torch.stack([unused, unused, own], 1).permute(0, 1, 3, 4, 2)))
        return levels

    def deltas(self, table, stride_times):
        """From priors of twice and four times `stride_times`, on the first of which the boxes lie."""
        return self.twice_per_cell(table / (0.1 * self.strides * stride_times), 0)

    def ranked(self, table, count=200):
        return table.gather(2, self.best.topk(count).indices.expand(-1, table.shape[1], -1))

    @property
    def labelled(self):
        return cat(self.best, self.scores.argmax(1, keepdim=True).float())


def by_level(*kinds):
    return [tensor for level in zip(*kinds, strict=True) for tensor in level]


def retinaface(s):
    # Its first priors are 16, 64 and 256 pixels.
    prior = s.strides**2 / 4
    box = cat((s.middle - s.centres) / (0.1 * prior), (s.size / prior).log() / 0.2)
    points = ((s.points() - s.centres) / (0.1 * prior)).flatten(1, 2)
    face = s.twice_per_cell(s.best, 0)
    return last(s.twice_per_cell(box, 0)), last(cat(1 - face, face)), last(s.twice_per_cell(points, 0))


def scrfd(s, batched=True):
    kinds = s.best, s.distances(s.corner) / s.strides, ((s.points() - s.corner) / s.strides).flatten(1, 2)
    lists = [
        last(s.twice_per_cell(level.flatten(2), second))
        for kind, second in zip(kinds, (0.001, 1.5, 0.5), strict=True)
        for level in s.maps(kind)
    ]
    return lists if batched else [each[0] for each in lists]


def yunet(s):
    points = ((s.points() - s.corner) / s.strides).flatten(1, 2)
    return [*s.lists(s.best**0.1), *s.lists(s.best**1.9), *s.lists(s.offsets), *s.lists(points)]


def obb_levels(s):
    x, y = ((s.middle - s.centres) / s.strides).split(1, 1)
    cos, sin = s.angle.cos(), s.angle.sin()
    shift, half = cat(x * cos + y * sin, y * cos - x * sin), s.size / s.strides / 2
    distances = cat(half - shift, half + shift).clamp(0, 15)[:, :, None]
    bins = (1 - (distances - torch.arange(16)[:, None]).abs()).clamp(min=1e-12).log().flatten(1, 2) + 20
    return by_level(s.maps(bins), s.maps(s.class_logits), s.maps(logit(s.angle / math.pi + 0.25)))


def pose_levels(s):
    pose = s.pose.unflatten(1, (5, 3))
    raw = torch.cat([(pose[:, :, :2] - s.corner) / s.strides / 2, logit(pose[:, :, 2:])], 2).flatten(1, 2)
    return by_level(s.maps(s.bins(16)), s.maps(s.class_logits), s.maps(raw))


def as_plain(s):
    return cat(s.cxcywh, s.scores)


def one_class(s):
    return cat(s.cxcywh, s.best)


def with_landmarks(s):
    return cat(s.cxcywh, s.best, s.points().flatten(1, 2))


def half_a_cell_back(s):
    return cat(s.middle - s.strides / 2, s.size, s.scores)


def near_their_cells(s):
    return cat(s.corner + s.offsets[:, :2].clamp(-0.45, 1.45) * s.strides, s.size, s.scores)


def as_softmax(s):
    """Class 0, the background, never comes out."""
    return cat(s.cxcywh, s.best * 0, s.with_background[:, 1:])


def segmenting(s):
    return cat(s.cxcywh, s.scores, s.coefficients), s.prototypes


def posing(s):
    return cat(s.cxcywh, s.scores, s.pose)


def oriented(s):
    return cat(s.turned, s.scores, s.angle)


def turned_within_reach(s):
    """The same, with the boxes that `obb_levels` cannot hold clamped as it does."""
    bins = torch.cat([each.flatten(2) for each in obb_levels(s)[::3]], 2).reshape(
        s.images.shape[0], 4, 16, -1
    )
    low, high = (bins.softmax(2) * torch.arange(16)[:, None]).sum(2).split(2, 1)
    (x, y), cos, sin = ((high - low) / 2).split(1, 1), s.angle.cos(), s.angle.sin()
    middle = s.centres + cat(x * cos - y * sin, x * sin + y * cos) * s.strides
    return cat(middle, (low + high) * s.strides, s.scores, s.angle)


@dataclass(frozen=True)
class Layout:
    head: str
    outputs: object
    same_as: object = as_plain  # a decoded YOLOv8 head with the same boxes
    recognised: bool = True
    anchors: str | None = None


LAYOUTS = {
    "v8, corners": Layout("yolov8-xyxy", lambda s: cat(s.boxes_xyxy, s.scores)),
    "v8, normalised": Layout("yolov8-cxcywh-normalised", lambda s: cat(s.cxcywh / s.image, s.scores)),
    "v8, transposed": Layout("yolov8-transposed", lambda s: last(as_plain(s))),
    "v5, normalised": Layout(
        "yolov5-cxcywh-normalised", lambda s: last(cat(s.cxcywh / s.image, s.best, s.conditional))
    ),
    "v7, one class": Layout("yolov7", lambda s: last(cat(s.cxcywh, s.best, 0.9 + s.best / 100)), one_class),
    "PP-YOLOE, joined": Layout("yolov8-transposed-xyxy", lambda s: last(cat(s.boxes_xyxy, s.scores))),
    "YOLO-NAS": Layout("boxes-scores", lambda s: (last(s.boxes_xyxy), last(s.scores))),
    "PP-YOLOE": Layout("boxes-scores", lambda s: (last(s.boxes_xyxy), s.scores)),
    "DAMO-YOLO": Layout("boxes-scores", lambda s: (last(s.scores), last(s.boxes_xyxy))),
    "boxes [B,N,1,4]": Layout("boxes-scores", lambda s: (last(s.boxes_xyxy)[:, :, None], last(s.scores))),
    "boxes and logits": Layout("boxes-scores-cxcywh", lambda s: (s.cxcywh, s.class_logits)),
    "four classes": Layout(
        "boxes-scores",
        lambda s: (last(cat(s.scores, s.best / 9)), last(s.boxes_xyxy)),
        lambda s: cat(as_plain(s), s.best / 9),
    ),
    "SSD": Layout("ssd", lambda s: (last(s.with_background), last(s.boxes_xyxy / s.image)), as_softmax),
    "SSD, logits": Layout(
        "ssd",
        lambda s: (last((s.with_background + 1e-9).log() + 5), last(s.boxes_xyxy / s.image)),
        as_softmax,
    ),
    "SSD, joined": Layout("ssd-cxcywh", lambda s: cat(s.cxcywh, s.with_background), as_softmax),
    "DeepStream-Yolo": Layout("deepstream", lambda s: last(cat(s.boxes_xyxy, s.labelled))),
    "v8 seg": Layout("yolov8-seg", lambda s: segmenting(s)[::-1], segmenting),
    "v5 seg": Layout(
        "yolov5-seg",
        lambda s: (last(cat(s.cxcywh, s.best, s.conditional, s.coefficients)), s.prototypes),
        segmenting,
    ),
    "v8 pose": Layout("yolov8-pose", posing, posing),
    "v8 OBB": Layout("yolov8-obb", oriented, oriented),
    "YOLOX": Layout("yolox", lambda s: last(cat(s.offsets, s.best, s.conditional))),
    "YOLOX, one class": Layout("yolox", lambda s: last(cat(s.offsets, s.best, s.best * 0 + 1)), one_class),
    "YOLOX, RKNN": Layout("yolox", lambda s: s.maps(cat(s.offsets, s.best, s.conditional))),
    "YOLOX, split logits": Layout(
        "yolox", lambda s: by_level(s.maps(logit(s.conditional)), s.maps(s.offsets), s.maps(logit(s.best)))
    ),
    "YuNet": Layout("yunet", yunet, with_landmarks),
    "v7, no grid": Layout(
        "yolov5-levels", lambda s: s.on_anchors(logit), near_their_cells, False, ANCHORS_FLAG
    ),
    "v5, RKNN": Layout(
        "yolov5-levels",
        lambda s: [each.permute(0, 1, 4, 2, 3).flatten(1, 2) for each in s.on_anchors(torch.clone)[::-1]],
        near_their_cells,
        False,
        ANCHORS_FLAG.replace(";", ","),
    ),
    "v8, RKNN": Layout(
        "yolov8-levels",
        lambda s: by_level(
            s.maps(s.bins(16)), s.maps(s.scores), s.maps(s.scores.sum(1, keepdim=True).clamp(0, 1))
        ),
    ),
    "v8, RKNN, one class": Layout(
        "yolov8-levels",
        lambda s: by_level(s.maps(s.bins(16)), s.maps(s.best), s.maps(s.best.clamp(0, 1))),
        one_class,
    ),
    "v8, Hailo": Layout(
        "yolov8-levels",
        lambda s: [each.permute(0, 2, 3, 1) for each in (*s.maps(s.class_logits)[::-1], *s.maps(s.bins(11)))],
    ),
    "v8, 64 classes": Layout(
        "yolov8-levels",
        lambda s: [
            *s.maps(functional.pad(s.class_logits, (0, 0, 0, 61), value=-12.0)),
            *s.maps(s.bins(16))[::-1],
        ],
        lambda s: functional.pad(as_plain(s), (0, 0, 0, 61)),
    ),
    "v8, raw lists": Layout("yolov8-levels", lambda s: (s.bins(8), s.class_logits)),
    "v8, joined maps": Layout("yolov8-levels", lambda s: s.maps(cat(s.bins(16) + 20, s.class_logits))),
    "v8 seg, Hailo": Layout(
        "yolov8-seg-levels",
        lambda s: [
            *by_level(s.maps(s.bins(16)), s.maps(s.class_logits), s.maps(s.coefficients)),
            s.prototypes,
        ],
        segmenting,
    ),
    "v8 pose, Hailo": Layout("yolov8-pose-levels", pose_levels, posing, False),
    "v8 OBB, Hailo": Layout("yolov8-obb-levels", obb_levels, turned_within_reach, False),
    "YOLO26, Hailo": Layout(
        "yolo26-levels",
        lambda s: [*s.maps(s.distances(s.centres) / s.strides), *s.maps(s.class_logits)],
    ),
    "RTMDet": Layout("rtmdet", lambda s: [*s.maps(s.class_logits), *s.maps(s.distances(s.corner))]),
    "NanoDet": Layout("nanodet", lambda s: [*s.lists(s.scores), *s.lists(s.bins(8))]),
    "NanoDet-Plus": Layout("nanodet-plus", lambda s: last(cat(s.scores, s.bins(8))), half_a_cell_back, False),
    "NanoDet-Plus, logit maps": Layout(
        "nanodet-plus", lambda s: s.maps(cat(s.class_logits, s.bins(8))), half_a_cell_back, False
    ),
    "GFL": Layout("gfl", lambda s: [*s.maps(s.class_logits), *s.maps(s.bins(17))], half_a_cell_back, False),
    "SCRFD": Layout("scrfd", scrfd, with_landmarks),
    "SCRFD, no batch": Layout("scrfd", lambda s: scrfd(s, batched=False)[:6], one_class),
    "RetinaFace": Layout(
        "retinaface", retinaface, lambda s: cat(s.cxcywh, s.best * 0, with_landmarks(s)[:, 4:])
    ),
    "SSD priors": Layout(
        "ssd-priors",
        lambda s: retinaface(s)[:2],
        lambda s: cat(s.cxcywh, s.best * 0, s.best),
        False,
        "16,16 9,9; 64,64 9,9; 256,256 9,9",
    ),
}


class Speaking(torch.nn.Module):
    """The detector, with a function of what it sees as its outputs."""

    def __init__(self, outputs):
        super().__init__()
        self.detector, self.outputs = trained(), outputs

    def forward(self, images):
        return self.outputs(Seen(images, self.detector.predict(images)))
