"""Choices and limits that the command line and the library share. `--help` imports this, so it stays light."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cyca.config.registry import FORMAT_OF_SUFFIX, FORMATS
from cyca.errors import UsageError

PathLike = str | os.PathLike[str]
Precision = Literal["auto", "float32", "bfloat16", "float16", "int16", "int8"]
BatchNormStatistics = Literal["stored", "image"]
Windows = Literal["auto", "always", "never"]
MaskValues = Literal["index", "source"]
ExportFormat = Literal["original", "transformers", "timm", "smp", "pytorch", "onnx", "safetensors"]

STANDARD_STREAM = "-"
STORE_VARIABLE, STORE_GIB = "CYCA_FEATURES_GIB", 4
RENDEZVOUS_VARIABLE = "CYCA_RENDEZVOUS"  # where the workers of --devices meet
MAX_DEVICES = 64
MAX_PIXELS = 250_000_000
MAX_SIDE = 65_535
MAX_FILE_BYTES = 8 * MAX_PIXELS + 2**20  # uncompressed 16-bit RGBA
MAX_BANDS, MAX_VOLUME_VALUES, MAX_RASTER_PIXELS = 256, 2**32, 10**11
MIN_TILE = 32
MAX_COPIES = 100


class Shard(NamedTuple):
    number: int
    total: int

    def of[Thing](self, things: Sequence[Thing]) -> Sequence[Thing]:
        return things[self.number :: self.total]


def parse_shard(text: str | None) -> Shard:
    if text is None:
        return Shard(0, 1)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"--shard: {text!r} is not I/N with I from 0 to N-1. The first of four shards is 0/4.")
    return Shard(int(match[1]), int(match[2]))


def parse_range(text: str) -> Any:
    """Two whole numbers, as for a 16-bit picture, or else the lows and the highs of one band or of each."""
    match = re.fullmatch(r"\s*(?:(\d{1,5})\s*[:-]\s*)?(\d{1,5})\s*", text)
    if match and int(match[1] or 0) < int(match[2]) <= 65_535:
        return int(match[1] or 0), int(match[2])
    with contextlib.suppress(ValueError):
        lows, highs = zip(*(map(float, band.split(":")) for band in text.split(",")), strict=True)
        if all(-1e30 < low < high < 1e30 for low, high in zip(lows, highs, strict=True)):
            return lows, highs
    raise UsageError(f"--range: {text!r} is not LOW:HIGH. For 12-bit data, use 0:4095. Bands are parted by commas.")


def parse_format(text: str | None) -> str | None:
    if text is None:
        return None
    name = text.lower() if text.lower() in FORMATS else FORMAT_OF_SUFFIX.get("." + text.lower().lstrip("."))
    if name is None:
        raise UsageError(f"--format: cyca does not write {text!r}. Choose from {', '.join(FORMATS)}.")
    return name


def parse_duration(text: str) -> float:
    """Seconds."""
    number = r"(\d{1,9}(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?", text.lower().replace(" ", ""))
    seconds = (
        sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True)) if match else 0
    )
    if not seconds:
        raise UsageError(f"--time: {text!r} is not a duration. Give it a unit, as in 90s, 10m or 1h30m.")
    return seconds


def parse_size(text: str) -> tuple[int, int]:
    """Height and width."""
    match = re.fullmatch(r"\s*(\d{1,4})\s*(?:[xX*,]\s*(\d{1,4})\s*)?", text)
    if not match or not all(8 <= int(side) <= 4096 for side in match.groups(match[1])):
        raise UsageError(f"--size: {text!r} is not N or WIDTHxHEIGHT, with sides from 8 to 4096.")
    return int(match[2] or match[1]), int(match[1])


def parse_numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in re.split(r"[,;\s]+", text.strip(" ()[],")))
    except ValueError:
        raise UsageError(f"{option}: {text!r} is not one number or three, like 0.485,0.456,0.406.") from None


def refuse_unused(what: str, **options: object) -> None:
    """Options that would have no effect on `what` are never dropped in silence."""
    for name, value in options.items():
        if value is not False and value not in (None, "auto", (), []):
            raise UsageError(f"--{name.replace('_', '-')} has no effect on {what}. Drop it.")


def parse_store_size(text: str | None) -> float:
    """The feature store's limit, in bytes."""
    if not re.fullmatch(r"\d+([.,]\d+)?", text := (text or "").strip() or str(STORE_GIB)):
        raise UsageError(f"{STORE_VARIABLE} is {text!r}. Set it to a number of GiB, or to 0 for no feature store.")
    return float(text.replace(",", ".")) * 2**30
