"""The settings file: defaults for any flag or argument, below flags and LOOKONCE_* variables."""

import difflib
import os
import tomllib
from collections.abc import Sequence
from typing import Any

import typer

from pipeline.core.errors import UsageError
from pipeline.core.limits import MAX_IMAGE_LABEL_BYTES

DEFAULT_FILE = "lookonce.toml"
_ALIASES = {"from": "from_model", "inputs": "input"}
_NAME_TABLE = "class_names"  # a table of the user's own names, not of settings


def apply_config(context: typer.Context, path: str | None) -> None:
    """Top-level keys serve every command that has them. A `[command]` table serves that one."""
    if path is None and not os.path.isfile(DEFAULT_FILE):
        return
    path = path or DEFAULT_FILE
    known = _settings_by_table(context.find_root().command)
    table = context.command_path.split()[1]
    content = _normalised(_read(path), path)
    shared = {key: value for key, value in content.items() if not isinstance(value, dict)}
    _check_names(shared, set().union(*known.values()), path)
    tables = {key: _normalised(value, path) for key, value in content.items() if key not in shared}
    _check_names(tables, set(known), path)
    for name, settings in tables.items():
        _check_names(settings, known[name], f"{path}, under [{name}],")

    chosen = shared | tables.get(table, {})
    context.default_map = {
        parameter.name: _checked(parameter, chosen[parameter.name], context, path)
        for parameter in context.command.params
        if parameter.name in chosen
    }


def name_pairs(pairs: Sequence[str]) -> dict[str, str]:
    """`--class-names puppy=dog`, repeated or with commas, as a mapping."""
    mapping: dict[str, str] = {}
    for given in pairs:
        for pair in given.split(",") if given.count("=") > 1 else [given]:
            name, _, target = (part.strip() for part in pair.partition("="))
            if not (name and target):
                raise UsageError(f"--class-names has {pair!r}. Give NAME=CLASS, as in puppy=dog.")
            if mapping.setdefault(name, target) != target:
                raise UsageError(f"--class-names maps {name!r} twice. Keep one.")
    return mapping


def _read(path: str) -> dict[str, Any]:
    from pipeline import storage

    entry = storage.stat(storage.resolve(path))
    if entry is None or entry.size > MAX_IMAGE_LABEL_BYTES:
        raise UsageError(f"{path} is not a settings file. Check --config and LOOKONCE_CONFIG.")
    try:
        return tomllib.loads(storage.read(entry.uri).decode("utf-8-sig"))
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def _normalised(table: dict[str, Any], path: str) -> dict[str, Any]:
    keys = [key.lower().replace("-", "_") for key in table]
    keys = [_ALIASES.get(key, key) for key in keys]
    if twice := {key for key in keys if keys.count(key) > 1}:
        raise UsageError(f"{path} sets {min(twice)} twice, in different spellings. Keep one.")
    settings = dict(zip(keys, table.values(), strict=True))
    if isinstance(names := settings.get(_NAME_TABLE), dict):
        if not all(isinstance(target, str | int) for target in names.values()):
            raise UsageError(
                f'{path}: each line of [{_NAME_TABLE}] maps a label to one class: puppy = "dog". '
                "Put a name that holds a dot or a space in quotes."
            )
        settings[_NAME_TABLE] = [f"{name}={target}" for name, target in names.items()]
    return settings


def _settings_by_table(root: Any) -> dict[str, set[str]]:
    def names(command: Any) -> set[str]:
        own = {parameter.name for parameter in command.params} - {"config"}
        return own.union(*map(names, getattr(command, "commands", {}).values()))

    return {name: names(command) for name, command in root.commands.items()}


def _check_names(settings: dict[str, Any], known: set[str], where: str) -> None:
    for name in settings.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {close[0]}?" if close else "Settings are named as the flags are."
        raise UsageError(f"{where} has an unknown setting, {name}. {remedy}")


def _checked(parameter: Any, value: Any, context: typer.Context, path: str) -> Any:
    """The value as if typed after its flag, so that both are held to the same rules."""
    takes_many = parameter.multiple or parameter.nargs == -1
    values = value if isinstance(value, list) and takes_many else [value]
    if any(isinstance(item, list | dict) for item in values):
        raise UsageError(f"{path}: {parameter.name} takes one value here, not a list or a table.")
    typed = [str(item) for item in values] if takes_many else str(value)
    try:
        parameter.process_value(context, typed)
    except typer.BadParameter as error:
        raise UsageError(f"{path}: {parameter.name} is wrong: {error.message}") from error
    return typed
