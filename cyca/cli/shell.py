"""What every command shares: the common options, the two streams and the exit status."""

import atexit
import functools
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, get_args

import click

from cyca.config.options import MAX_DEVICES, BatchNormStatistics, Precision, Windows
from cyca.errors import CycaError, UsageError, explain, is_out_of_memory
from cyca.io.csv_escape import tab_separated

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
        print(f"{prefix}{record.getMessage()}\n", end="", file=sys.stderr, flush=True)


def options(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, decorator: decorator(inner), reversed(decorators), function)


def choice(names: Any) -> click.Choice:
    """Of a Literal, or of a collection."""
    return click.Choice(get_args(names) or list(names), case_sensitive=False)


def common(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options of every command, and turn a user's mistake into one line and an exit status."""

    @click.option("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps.")
    @click.option("--overwrite", is_flag=True, help="Replace outputs that differ from this command's. Never inputs.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
    @click.option("--quiet", "-q", is_flag=True, help="No progress or notes; only warnings and errors.")
    @functools.wraps(function)
    def command(quiet: bool, devices: int = 1, hand_over: Callable | None = None, **arguments: Any) -> None:
        """A worker of --devices hands its error over to the process that started it."""
        log = logging.getLogger("cyca")
        log.handlers, log.propagate = [_StandardError()], False
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        if hasattr(sys.stdout, "reconfigure"):  # file names need not be valid text
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        interrupts = _note_interrupts()
        # Sweeping PyTorch's objects, as it loads and again at the end, takes a good part of a short run.
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        atexit.register(_skip_last_collection)
        try:
            if devices > 1:
                from cyca.cli.workers import run_in_workers

                sys.exit(run_in_workers(click.get_current_context(), devices))
            sys.exit(1 if function(**arguments) else 0)
        except (Exception, KeyboardInterrupt) as raised:
            error = KeyboardInterrupt() if interrupts else raised
            if hand_over is None:
                sys.exit(_report(error))
            if isinstance(error, CycaError | OSError | KeyboardInterrupt) or is_out_of_memory(error):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                hand_over(error)
                os._exit(1)  # with a closed pipe, a normal exit would complain
            raise

    return command


def _note_interrupts() -> list[int]:
    """The signals so far. A library may swallow a KeyboardInterrupt, and raise an error that blames its input."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, interrupt)
    return received


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would list each of its objects that is left as a leak
        gc.freeze()


def _report(error: BaseException) -> int:
    """Say what a user can mend, and return the exit status."""
    log = logging.getLogger("cyca")
    if isinstance(error, KeyboardInterrupt):
        log.warning("Interrupted. Run the same command to continue.")
        return 130
    if isinstance(error, CycaError):
        log.error("%s", error)
    elif is_out_of_memory(error):
        log.error("Out of memory. Free some, or choose another --device, and run the command again.")
    elif isinstance(error, OSError) and not isinstance(error, BrokenPipeError):  # on which Click ends quietly
        log.error("%s", explain(error))
    else:
        raise error
    return 2 if isinstance(error, UsageError) else 1


devices_option = click.option(
    "--devices",
    type=click.IntRange(1, MAX_DEVICES),
    default=1,
    metavar="N",
    help="Share the work among N GPUs, or N processes on the CPU.",
)
exclude_option = click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Leave out the files that match. Repeatable."
)
masks_option = click.option(
    "--masks", metavar="PATH|none", help="The folder of --src's masks, a pattern such as '*_gt.png', or none."
)
subset_options = options(
    masks_option,
    click.option("--files-from", metavar="FILE|-", help="Take these paths, one per line or NUL-separated."),
    click.option("--include", metavar="GLOB", multiple=True, help="Take only the images that match. Repeatable."),
    exclude_option,
    click.option("--shard", metavar="I/N", help="Do every Nth image, starting at I (from 0)."),
    devices_option,
)
selection_options = options(
    subset_options,
    click.option(
        "--precision", type=choice(Precision), default="auto", help="auto takes the fastest that is accurate."
    ),
)
ignore_option = click.option(
    "--ignore", metavar="ID|NAME", multiple=True, help="A mask value or class to ignore, besides 255. Repeatable."
)
windows_option = click.option(
    "--windows",
    type=choice(Windows),
    default="auto",
    help="Segment in sliding windows. auto does so for images much larger than the model's frames.",
)
key_option = click.option(
    "--key", metavar="NAME", help="Which network to take from a file, or which output of an ONNX file."
)
range_option = click.option(
    "--range",
    metavar="LOW:HIGH",
    help="Black and white in 16-bit files and scans, such as 0:4095, or -1000:400 for CT.",
)
trust_option = click.option(
    "--trust", is_flag=True, default=None, help="Load a torch.export or TorchScript file, which can run any code."
)
values_option = click.option(
    "--values",
    type=click.Choice(["-1:1", "0:1", "0:255"]),
    help="What an ONNX or torch.export generator takes and gives.  [default: by a trial]",
)
network_options = options(range_option, key_option)
# What someone else's model does not say of itself. With labelled images, cyca works these out.
hint_options = options(
    click.option(
        "--arch", metavar="NAME", help="compact, lenet, dtn, convnet, a timm name, torchvision:NAME or smp:NAME."
    ),
    click.option("--classes", metavar="A,B|FILE", help="Your own model's class names, in the order of its outputs."),
    click.option("--size", metavar="N|WxH", help="The size to which images are resized for the network."),
    click.option("--mean", metavar="R,G,B", help="What your own model subtracts from pixels in 0..1."),
    click.option("--std", metavar="R,G,B", help="What it then divides them by."),
    click.option(
        "--crop",
        type=float,
        metavar="FRACTION",
        help="Your own classifier's centre crop: 0.875 for Resize(256), CenterCrop(224).  [default: the whole image]",
    ),
    click.option("--interpolation", type=click.Choice(["bilinear", "bicubic"]), help="How your own model resizes."),
    click.option("--head", metavar="FILE", help="The classifier's file, if --ckpt holds the encoder alone."),
    trust_option,
)
generator_options = options(
    click.option(
        "--batch-norm",
        type=choice(BatchNormStatistics),
        help="Batch norm's stored statistics (the default), or each image's, as in pix2pix's test script.",
    ),
    network_options,
)


def print_line(text: str) -> None:
    print(text + "\n", end="", flush=True)  # in one write, since other ranks may share the stream


def print_json(record: dict[str, Any]) -> None:
    print_line(json.dumps(record))


def record_printer(as_json: bool, *fields: str) -> Callable[[dict[str, Any]], None]:
    """Print each image's record: whole as JSON, or else its fields. Errors have gone to standard error already."""

    def print_fields(record: dict[str, Any]) -> None:
        if "error" not in record:
            print_line(tab_separated([str(record[one]) for one in fields]) if fields[1:] else record[fields[0]])

    return print_json if as_json else print_fields


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    """One object, as JSON or as a line for each field."""
    if as_json:
        print_json(facts)
        return
    lines = {f"{name.replace('_', ' ')}:": text for name, value in facts.items() if (text := _brief(value))}
    for name, text in lines.items():
        print_line(f"{name:{max(map(len, lines))}} {text}")


def _brief(value: Any, most: int = 12) -> str:
    if isinstance(value, dict):
        value = [f"{name}: {_brief(inner)}" for name, inner in value.items() if inner is not None]
    if isinstance(value, list):
        return ", ".join(map(_brief, value[:most])) + (f" and {len(value) - most} more" if len(value) > most else "")
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
