"""Discovers custom tasks and channel models."""

import re
from collections.abc import Container
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

from semlink.errors import InputError
from semlink.settings import read_settings

ENTRY_POINT_GROUP = "semlink.plugins"
PLUGIN_NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,63}$"


@cache
def load_plugin_modules() -> list[ModuleType]:
    """Import the modules named by `Settings.plugins` and by entry points. A request can never name one.

    Imports are process-wide, so this reads the process's settings.
    """
    entry_point_modules = (entry_point.module for entry_point in entry_points(group=ENTRY_POINT_GROUP))
    module_names = sorted({*read_settings().plugins, *entry_point_modules})
    try:
        return [import_module(name) for name in module_names]
    except ImportError as error:
        raise InputError(
            f"a plugin cannot be imported ({error}): install it, or add it to PYTHONPATH", code="invalid_plugin"
        ) from error


def find_plugin_classes(base_class: type, reserved_names: Container[str]) -> dict[str, Any]:
    """Return the plugins' subclasses of `base_class` by their `name`, which must not be in `reserved_names`."""
    classes_by_name: dict[str, Any] = {}
    members = (member for module in load_plugin_modules() for member in vars(module).values())
    for plugin_class in dict.fromkeys(member for member in members if isinstance(member, type)):
        is_builtin = plugin_class.__module__.startswith("semlink.")
        if is_builtin or not issubclass(plugin_class, base_class) or "name" not in vars(plugin_class):
            continue
        name = vars(plugin_class)["name"]
        if name in classes_by_name or name in reserved_names or not re.fullmatch(PLUGIN_NAME_PATTERN, name):
            raise InputError(
                f"{plugin_class.__name__} in {plugin_class.__module__} needs a new name in lower case, got {name!r}",
                code="invalid_plugin",
            )
        classes_by_name[name] = plugin_class
    return classes_by_name
