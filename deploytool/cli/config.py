"""`--config FILE.toml`: options for every command, and a table such as `[export]` for one."""

import difflib
import re
import sys
from pathlib import Path
from typing import Any

import click

from deploytool.errors import InputError

CONFIG_PATH = "deploytool.config"
# These mean something else to the other commands.
IN_ITS_TABLE_ONLY = {"fuse": ("iou", "weights"), "verify": ("precision",)}


def spare_config(context: click.Context, _option: click.Parameter, output: Path | None) -> Path | None:
    """The API protects the inputs that it reads, but never sees the config file."""
    if output and CONFIG_PATH in context.meta:
        from deploytool.files import refuse_to_overwrite

        refuse_to_overwrite([output], [context.meta[CONFIG_PATH]])
    return output


def load_config(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    context.meta[CONFIG_PATH] = path
    group = context.find_root().command
    assert isinstance(group, click.Group)
    document = _read(path)
    tables = {name: document.pop(name) for name in group.commands if isinstance(document.get(name), dict)}
    everywhere = {key for command in group.commands.values() for key in _options(command)}
    values = _checked(document, everywhere, path)
    for key in IN_ITS_TABLE_ONLY.get(str(context.command.name), ()):
        values.pop(key, None)
    for name, table in tables.items():
        checked = _checked(table, set(_options(group.commands[name])), path)
        if name == context.command.name:
            values |= checked
    own = _options(context.command)
    context.default_map = {
        str(own[key].name): _as_typed(own[key], value, path) for key, value in values.items() if key in own
    }


def _checked(table: dict[str, Any], known: set[str], path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)
            raise InputError(f"'{path}' has an unknown key, '{written}'", hint=nearest[0])
        if key in values:
            raise InputError(f"'{path}' sets '{key}' twice", hint="remove one")
        values[key] = value
    return values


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
    text, hint = read_text(path), 'lines such as conf = 0.3 or head = "yolov8"'
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        from deploytool.data.documents import kind_of_text, wrong_kind

        if kind := kind_of_text(text):
            raise wrong_kind(path, kind, "TOML", hint) from error
        raise InputError(f"'{path}' is not valid TOML", str(error), hint=hint) from error


def _as_typed(option: click.Parameter, value: Any, path: Path) -> Any:
    """As on the command line, so that both are validated alike. Paths start at the file's folder."""
    if option.name == "head" and isinstance(value, dict):
        return value
    if (
        option.name == "anchors"
        and isinstance(value, list)
        and all(isinstance(level, list) for level in value)
    ):
        return ";".join(re.sub(r"[][]", "", str(level)) for level in value)
    listed = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) for item in listed):
        raise InputError(f"'{path}' has a table for {option.opts[-1]}", hint="a value, or a list of them")
    items = [",".join(map(str, item)) if isinstance(item, list) else str(item) for item in listed]
    if option.multiple or (option.name == "names" and isinstance(value, list)):
        return items
    if option.name == "dynamic" and isinstance(value, bool):
        return "auto" if value else None
    if option.name == "embed_preprocess" and isinstance(value, bool):
        return "rgb" if value else "no"
    text = ",".join(items)
    if option.name == "names":
        from deploytool.data.names import names_files

        return next(iter(names_files(str(path.parent / text))), text)
    return str(path.parent / text) if isinstance(option.type, click.Path) else text
