"""Format numbers for messages and pages."""

import math


def format_interval(low: float, high: float, digits: int = 0, separator: str = "% to ") -> str:
    """Format two fractions as "LOW% to HIGH%" with `digits` decimals, rounded outward.

    `separator` stands between the two numbers, as "-" does in "LOW-HIGH%".
    """
    scale = 10 ** (digits + 2)
    lower = math.floor(round(low * scale, 6)) / scale
    upper = math.ceil(round(high * scale, 6)) / scale
    return f"{100 * lower:.{digits}f}{separator}{upper:.{digits}%}"


def format_count(number: int, singular: str = "", plural: str = "") -> str:
    """Format `number` with thousands separators, followed by the noun if one is given."""
    if not singular:
        return f"{number:,}"
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def format_percent(fraction: float) -> str:
    """Format `fraction` without trailing zeros, as in "99.5%"."""
    return f"{100 * fraction:g}%"


def format_rounded_percent(fraction: float, digits: int = 0) -> str:
    """Format a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    step = 10 ** -(digits + 2)
    if 0 < fraction < 1:
        fraction = min(max(fraction, step), 1 - step)
    return f"{fraction:.{digits}%}"


def format_megabytes(byte_count: int) -> str:
    """Format `byte_count` in whole megabytes, as in "88 MB"."""
    return f"{byte_count / 1e6:,.0f} MB"


def format_duration(seconds: float) -> str:
    """Return a rounded duration in words, such as "about 5 minutes"."""
    minutes = max(round(seconds / 60), 1)
    if minutes < 90:
        return "about a minute" if minutes == 1 else f"about {minutes} minutes"
    return f"about {round(minutes / 60):,} hours"


def format_class_label(class_id: int, name: str | None) -> str:
    """Return `name`, or "class 12" for an unnamed class with the id 12."""
    return name or f"class {class_id}"
