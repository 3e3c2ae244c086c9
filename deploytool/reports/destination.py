"""Where `predict` writes, and whether it may."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from deploytool.data.images import ImageFile
from deploytool.errors import InputError
from deploytool.files import refuse_model_name, refuse_to_overwrite, require_writable
from deploytool.ownership import LEDGER, in_ledgers, require_replaceable_results

Format = Literal["coco", "yolo", "images"]
SUFFIXES = {"yolo": ".txt", "images": ".png"}


def checked_paths(
    output: Path, form: Format, files: Sequence[ImageFile], inputs: Iterable[Path]
) -> list[Path]:
    """The files to write, of which each is new or is `predict`'s own earlier output."""
    if form == "coco":
        refuse_to_overwrite([output], inputs)
        refuse_model_name(output)
        require_replaceable_results(output)
        return [output]
    sources: dict[Path, str] = {}
    for file in files:
        path = output / Path(file.name).with_suffix(SUFFIXES[form])
        if sources.setdefault(path, file.name) != file.name:
            raise InputError(
                f"'{sources[path]}' and '{file.name}' would both be written to '{path}'",
                hint="rename one of them",
            )
    for path in (*sources, *{path.with_name(LEDGER) for path in sources}):
        require_writable(path)
    refuse_to_overwrite(sources, inputs)
    own = in_ledgers(sources)
    # Even an empty file is a label: it says that its image has no objects.
    if foreign := [path for path in sources if path.exists() and path not in own]:
        raise InputError(
            f"writing '{foreign[0]}' would overwrite a file that predict did not write, or an edited one",
            *([f"the same goes for {len(foreign) - 1} more"] if foreign[1:] else []),
            hint="another folder for -o, or delete such files first",
        )
    return list(sources)


def left_over(output: Path, form: Format, written: Sequence[Path]) -> list[Path]:
    """What earlier runs wrote for other images. It is kept, since a folder may be filled in parts."""
    if form == "coco":
        return []
    return sorted(in_ledgers(set(output.rglob(f"*{SUFFIXES[form]}")) - set(written)))
