"""Plumbing that knows nothing of scans."""

import sys
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any


@cache
def plugins(package: str, name: str, *, folders_only: bool = False) -> list[Any]:
    """Collect what each module of `package` defines as `name`, so that adding one changes no other file."""
    folders = sys.modules[package].__path__
    members = [member.name for member in iter_modules(folders) if member.ispkg or not folders_only]
    modules = [import_module(f"{package}.{member}") for member in members]
    return [getattr(module, name) for module in modules if hasattr(module, name)]
