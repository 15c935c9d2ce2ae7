"""Joining a project's switches to the options that its user gives."""

from collections.abc import Iterable, Mapping
from typing import Any


def with_disabled(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    given = options.get("disable") or []
    return {**options, "disable": [*([given] if isinstance(given, str) else given), *names]}
