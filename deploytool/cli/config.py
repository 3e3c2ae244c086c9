"""`--config FILE.toml`: one file of options that every command can share."""

import difflib
import sys
from pathlib import Path
from typing import Any

import click

from deploytool.errors import InputError


def load_config(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    group = context.find_root().command
    assert isinstance(group, click.Group)
    known = {key for command in group.commands.values() for key in _options(command)}
    own = _options(context.command)
    defaults: dict[str, Any] = {}
    for written, value in _read(path).items():
        key = written.replace("_", "-")
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)
            raise InputError(f"'{path}' has an unknown key, '{written}'", hint=nearest[0])
        if key in own:
            name = str(own[key].name)
            if name in defaults:
                raise InputError(f"'{path}' sets '{key}' twice", hint="remove one")
            defaults[name] = _as_typed(own[key], value, path.parent)
    context.default_map = defaults


def _options(command: click.Command) -> dict[str, click.Parameter]:
    return {
        spelling.removeprefix("--"): option
        for option in command.params
        for spelling in option.opts
        if spelling.startswith("--") and option.expose_value
    }


def _read(path: Path) -> dict[str, Any]:
    from deploytool.files import read_text

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"'{path}' is not valid TOML", str(error), hint='lines such as conf = 0.3 or head = "yolov8"'
        ) from error


def _as_typed(option: click.Parameter, value: Any, folder: Path) -> Any:
    """As on the command line, so that both are validated alike. Paths start at the file's folder."""
    items = [str(item) for item in (value if isinstance(value, list) else [value])]
    if option.multiple:
        return items
    if option.name == "dynamic" and isinstance(value, bool):
        return "auto" if value else None
    text = ",".join(items)
    names_file = option.name == "names" and (folder / text).suffix and (folder / text).is_file()
    return str(folder / text) if isinstance(option.type, click.Path) or names_file else text
