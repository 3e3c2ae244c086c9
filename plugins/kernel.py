"""Hard, DIoU and Soft-NMS in one Triton kernel, with one block of threads for each image.

It gathers the candidates of an image, keeps them in registers, and then emits the best and applies it to
the rest until none is left. Nothing is sorted, and nothing goes back to the host.
The arithmetic is the reference's, in the same order, so that both agree on a threshold.
"""

import triton
import triton.language as tl

from deploytool.boxes import geometry

# A fused multiply-add rounds once where the reference rounds twice.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}

TINY = tl.constexpr(geometry.TINY)
LONGEST_SIDE = tl.constexpr(geometry.LONGEST_SIDE)
LARGEST_FLOAT = tl.constexpr(3.4028234663852886e38)
LAST_ROW = tl.constexpr(2**31 - 1)
CHUNK = tl.constexpr(4096)  # rows that are read at a time
# Each step costs as much as the slots in use, so a quiet image takes fewer.
FEW, SOME, MOST = tl.constexpr(256), tl.constexpr(1024), tl.constexpr(4096)


@triton.jit
def _corners(boxes: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    first = boxes + rows * 4
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + 1, mask, 0.0),
        tl.load(first + 2, mask, 0.0),
        tl.load(first + 3, mask, 0.0),
    )


@triton.jit
def _offered(image: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """The bits of each row's score, which are in the order of the scores. 0 where it is no candidate."""
    boxes, scores, count, conf, min_area = image
    score = tl.load(scores + rows, rows < count, 0.0)
    passed = (score > conf) & (score <= LARGEST_FLOAT)
    x1, y1, x2, y2 = _corners(boxes, rows, passed)
    width, height = x2 - x1, y2 - y1
    usable = (width >= 0) & (width < LONGEST_SIDE) & (height >= 0) & (height < LONGEST_SIDE)
    return tl.where(passed & usable & (width * height >= min_area), score.to(tl.int32, bitcast=True), 0)


@triton.jit
def _count_above(image: tl.tuple, count: tl.tensor, bits: tl.tensor) -> tl.tensor:
    found = tl.zeros([CHUNK], tl.int32)
    for start in range(0, count, CHUNK):
        found += (_offered(image, start + tl.arange(0, CHUNK)) > bits).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _collect(
    image: tl.tuple, count: tl.tensor, cut: tl.tensor, ties: tl.tensor, most: tl.tensor, workspace: tl.tensor
) -> tl.tensor:
    """Lists up to `most` rows: those that score above `cut`, and the first `ties` on it. Counts them all."""
    found = 0
    for start in range(0, count, CHUNK):
        rows = start + tl.arange(0, CHUNK)
        bits = _offered(image, rows)
        taken = bits > cut
        if ties > 0:
            level = (bits == cut).to(tl.int32)
            taken |= (bits == cut) & (tl.cumsum(level, 0) <= ties)
            ties -= tl.sum(level)
        slots = found + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(workspace + slots, rows, taken & (slots < most))
        found += tl.sum(taken.to(tl.int32))
    tl.debug_barrier()  # other threads read the list, or write it again
    return found


@triton.jit
def _candidates(image: tl.tuple, count: tl.tensor, most: tl.tensor, workspace: tl.tensor) -> tl.tensor:
    """Lists the best `most` rows in the workspace, and gives their number."""
    cut = tl.zeros([], tl.int32)
    found = _collect(image, count, cut, cut, most, workspace)
    if found > most:
        # The score of the last one to get in, bit by bit.
        for place in range(31):
            trial = cut | (1 << (30 - place))
            if _count_above(image, count, trial - 1) >= most:
                cut = trial
        found = _collect(image, count, cut, most - _count_above(image, count, cut), most, workspace)
    return found


@triton.jit
def _area(width: tl.tensor, height: tl.tensor, pixel_offset: tl.constexpr) -> tl.tensor:
    if pixel_offset:
        width, height = width + 1, height + 1
    return tl.maximum(width, 0.0) * tl.maximum(height, 0.0)


@triton.jit
def _centre_penalty(a: tl.tuple, b: tl.tuple, beta: tl.constexpr) -> tl.tensor:
    across = (a[0] + a[2]) * 0.5 - (b[0] + b[2]) * 0.5
    down = (a[1] + a[3]) * 0.5 - (b[1] + b[3]) * 0.5
    width = tl.maximum(a[2], b[2]) - tl.minimum(a[0], b[0])
    height = tl.maximum(a[3], b[3]) - tl.minimum(a[1], b[1])
    penalty = tl.div_rn(across * across + down * down, width * width + height * height + TINY)
    if beta != 1:
        penalty = tl.exp2(tl.log2(penalty) * beta)
    return penalty


@triton.jit
def _decay(
    a: tl.tuple,
    b: tl.tuple,
    limits: tl.tuple,
    diou_beta: tl.constexpr,
    pixel_offset: tl.constexpr,
    method: tl.constexpr,
) -> tl.tensor:
    """What the box `a` multiplies the scores of the boxes `b` by."""
    iou, sigma, small_box, small_box_iou = limits
    width = tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0])
    height = tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1])
    shared = _area(width, height, pixel_offset)
    areas = _area(a[2] - a[0], a[3] - a[1], pixel_offset) + _area(b[2] - b[0], b[3] - b[1], pixel_offset)
    # Most pairs share nothing, and an exact division of 0 takes the slow path.
    touch = shared > 0
    overlap = tl.where(
        touch, tl.div_rn(tl.where(touch, shared, 1.0), tl.where(touch, areas - shared, 1.0)), 0.0
    )
    if method == "soft-gaussian":
        factor = tl.exp(overlap * overlap * (-1 / sigma))
    else:
        sides = tl.maximum(tl.minimum(a[2] - a[0], a[3] - a[1]), tl.minimum(b[2] - b[0], b[3] - b[1]))
        threshold = tl.where(sides < small_box, small_box_iou, iou)
        measure = overlap - _centre_penalty(a, b, diou_beta) if method == "diou" else overlap
        factor = tl.where(measure > threshold, 1 - overlap if method == "soft-linear" else 0.0, 1.0)
    return factor


@triton.jit
def _best(live: tl.tensor, rank: tl.tensor, method: tl.constexpr) -> tl.tuple:
    """The best live score, or 0, and its row."""
    if method == "hard" or method == "diou":
        winner = tl.max(tl.where(live > 0, rank, 0))
        score = (winner >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        score = tl.max(live)
        winner = tl.max(tl.where(live == score, rank, 0))
    return score, (winner & LAST_ROW).to(tl.int32) ^ LAST_ROW


@triton.jit
def _suppress(
    work: tl.tuple,
    limits: tl.tuple,
    diou_beta: tl.constexpr,
    pixel_offset: tl.constexpr,
    method: tl.constexpr,
    slots: tl.constexpr,
) -> tl.tensor:
    boxes, scores, groups, workspace, found, conf, max_det, kept_scores, kept_rows = work
    used = tl.arange(0, slots) < found
    rows = tl.load(workspace + tl.arange(0, slots), used, 0)
    live, group = tl.load(scores + rows, used, 0.0), tl.load(groups + rows, used, 0)
    everyone = _corners(boxes, rows, used)
    # One number for the order of the candidates: by score, then by row.
    rank = (live.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (rows ^ LAST_ROW).to(tl.int64)

    emitted = 0
    score, row = _best(live, rank, method)
    while (score > 0) & (emitted < max_det):
        tl.store(kept_scores + emitted, score)
        tl.store(kept_rows + emitted, row)
        emitted += 1
        best = _corners(boxes, row, score > 0)
        factor = _decay(best, everyone, limits, diou_beta, pixel_offset, method)
        live = tl.where(group == tl.load(groups + row), live * factor, live)
        live = tl.where((live > conf) & (rows != row), live, 0.0)
        score, row = _best(live, rank, method)
    return emitted


@triton.jit(do_not_specialize=["count", "max_det", "max_candidates"])
def fused_nms(
    boxes: tl.tensor,  # float32 [B,count,4], xyxy
    scores: tl.tensor,  # float32 [B,count], in any order
    groups: tl.tensor,  # integers [B,count]; rows compete where these are equal
    count: tl.tensor,
    kept_counts: tl.tensor,  # int32 [B,1]
    kept_scores: tl.tensor,  # float32 [B,max_det], falling, padded with zeros
    kept_rows: tl.tensor,  # int32 [B,max_det], padded with zeros
    workspace: tl.tensor,  # int32 [B,max_candidates]
    conf: tl.tensor,
    iou: tl.tensor,
    diou_beta: tl.constexpr,
    sigma: tl.tensor,
    small_box: tl.tensor,
    small_box_iou: tl.tensor,
    min_area: tl.tensor,
    pixel_offset: tl.constexpr,
    max_det: tl.tensor,
    max_candidates: tl.tensor,
    method: tl.constexpr,
) -> None:
    """TensorRT passes inputs, integers, then outputs. The settings that follow are compiled in for it."""
    image = tl.program_id(0).to(tl.int64)
    boxes, scores, groups = boxes + image * count * 4, scores + image * count, groups + image * count
    kept_scores, kept_rows = kept_scores + image * max_det, kept_rows + image * max_det
    workspace += image * max_candidates
    found = _candidates((boxes, scores, count, conf, min_area), count, max_candidates, workspace)

    work = (boxes, scores, groups, workspace, found, conf, max_det, kept_scores, kept_rows)
    limits = (iou, sigma, small_box, small_box_iou)
    if found <= FEW:
        emitted = _suppress(work, limits, diou_beta, pixel_offset, method, FEW)
    elif found <= SOME:
        emitted = _suppress(work, limits, diou_beta, pixel_offset, method, SOME)
    else:
        emitted = _suppress(work, limits, diou_beta, pixel_offset, method, MOST)

    tl.store(kept_counts + image, emitted)
    for start in range(emitted, max_det, FEW):
        padding = start + tl.arange(0, FEW)
        tl.store(kept_scores + padding, 0.0, padding < max_det)
        tl.store(kept_rows + padding, 0, padding < max_det)
