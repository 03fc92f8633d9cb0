"""Rates, durations and sizes, as people type them.

`k`, `M`, `G` and `T` are powers of 1000, and `Ki`, `Mi`, `Gi` and `Ti` powers of 1024. In a
rate, `b` is a bit and `B` a byte. A bare number is in bit/s, seconds or bytes.
"""

import math
import re

from thinwire.errors import InputError

_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?) ?(\D*)", re.ASCII)
_PREFIX = r"(?i:(?P<prefix>[kmgt]i?|kilo|mega|giga|tera))? ?"
_RATE = re.compile(_PREFIX + r"(?P<unit>(?i:bits?|bytes?|b))?(?i:ps|/s|/sec|/second)?", re.ASCII)
_SIZE = re.compile(_PREFIX + r"(?i:bytes?|b)?", re.ASCII)
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "µs", "μs", "usec", "microsecond", "microseconds"), 1e-6),
    "ns": 1e-9,
    "min": 60.0,
}
_LONGEST = 64


def parse_rate(text: str) -> float:
    """Bits per second, above zero, from `10 Mbit/s`, `10mbit`, `10Mbps` or `1.5 MB/s`."""
    examples = "10 Mbit/s or 1.5 MB/s"
    number, unit = _split(text, "rate", examples)
    match = _RATE.fullmatch(unit)
    if not match or number == 0:
        raise _refusal(text, "rate above zero", examples)
    word = match["unit"] or "bit"
    if word == "B" and unit.endswith(("PS", "/S")):
        raise InputError(f"{text!r} in capitals could be bits or bytes: write {examples}")
    in_bytes = word == "B" or word.lower().startswith("byte")
    return number * _scale(match["prefix"]) * (8 if in_bytes else 1)


def parse_duration(text: str) -> float:
    """Seconds, from `20 ms`, `150us` or `0.5 s`."""
    examples = "20 ms or 0.5 s"
    number, unit = _split(text, "duration", examples)
    if unit.lower() not in _SECONDS:
        raise _refusal(text, "duration", examples)
    return number * _SECONDS[unit.lower()]


def parse_size(text: str) -> int:
    """Bytes, from `4096`, `4 kB`, `1.5MB` or `2 MiB`."""
    examples = "4096, 4 kB or 2 MiB"
    number, unit = _split(text, "size", examples)
    match = _SIZE.fullmatch(unit)
    if not match:
        raise _refusal(text, "size", examples)
    return round(number * _scale(match["prefix"]))


def format_rate(bits_per_s: float) -> str:
    """Three significant digits, such as `1.5 Mbit/s`."""
    return _with_prefix(bits_per_s, "bit/s")


def format_size(n_bytes: float) -> str:
    """Three significant digits, such as `4.1 kB`."""
    return _with_prefix(n_bytes, "B")


def format_duration(seconds: float) -> str:
    """Three significant digits, such as `12.5 ms`."""
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def _split(text: str, kind: str, examples: str) -> tuple[float, str]:
    tidy = " ".join(text.split())
    match = _QUANTITY.fullmatch(tidy) if len(tidy) <= _LONGEST else None
    # The margin keeps the value finite after the largest prefix.
    if not match or not math.isfinite(float(match[1]) * 1e20):
        raise _refusal(text, kind, examples)
    return float(match[1]), match[2]


def _refusal(text: str, kind: str, examples: str) -> InputError:
    hint = ", with a decimal point and no comma" if "," in text else ""
    return InputError(f"{text[:_LONGEST]!r} is not a {kind}: write it like {examples}{hint}")


def _scale(prefix: str | None) -> int:
    if not prefix:
        return 1
    base = 1024 if prefix[-1] in "iI" else 1000
    return base ** ("kmgt".index(prefix[0].lower()) + 1)


def _with_prefix(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"
