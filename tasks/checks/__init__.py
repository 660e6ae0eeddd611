"""Check types. Each module in `types/` defines one type, whose class is the module's `CHECK`."""

import pkgutil
from functools import cache
from importlib import import_module

from . import types
from .base import Check, InspectionTool, ProbeContext

__all__ = ["Check", "InspectionTool", "ProbeContext", "get_check_class", "list_check_types"]


@cache
def list_check_types() -> list[str]:
    return [name for _, name, _ in pkgutil.iter_modules(types.__path__)]


def get_check_class(name: str) -> type[Check]:
    return import_module(f".{name}", types.__name__).CHECK
