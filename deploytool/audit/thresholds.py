"""Whether a default may stand in for a threshold of the NMS that `--replace` takes off."""

from deploytool.audit.findings import Audited
from deploytool.audit.nms_rules import NO_IOU_THRESHOLD, NO_SCORE_THRESHOLD
from deploytool.errors import InputError
from deploytool.heads.settings import Settings
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.frozen import flag


def require_old_thresholds(old: OnnxModel, settings: Settings) -> None:
    """Refuses to guess a threshold that the old NMS has but does not show. One that it lacks is no guess."""
    model, in_effect = Audited(old.flow, old.contract), settings.suppression.in_effect()
    unread = [
        flag(name)
        for name, lacks in (("conf", NO_SCORE_THRESHOLD), ("iou", NO_IOU_THRESHOLD))
        if name in in_effect and not settings.is_stated(name) and not any(lacks.check(model))
    ]
    if unread:
        raise InputError(
            f"cannot read {' or '.join(unread)} from the NMS of '{old.label}',"
            " and a default may change its boxes",
            hint=f"{' and '.join(unread)} with what the new NMS should have",
        )
