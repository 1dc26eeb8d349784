"""A model on Hugging Face, as a folder in that library's cache. Only its configs and weights are fetched."""

import contextlib
import functools
import logging
import re
from pathlib import Path
from typing import Any

from cyca.errors import CycaError, UsageError, explain

log = logging.getLogger(__name__)
CONFIG, PROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
ON_HUB = re.compile(r"hf(?:[-_]hub)?:(?://)?(.*)", re.DOTALL)
_NAME = re.compile(r"(\w[\w.\-]*(?:/\w[\w.\-]*)?)(?:@([\w.\-/]+))?")
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


@functools.cache
def downloaded(name: str) -> Path:
    """`name` is OWNER/MODEL, with an optional @REVISION. Without a connection, an earlier download serves."""
    if not (match := _NAME.fullmatch(name.strip())):
        raise UsageError(f"--ckpt: {name!r} is no model's name. Write it like hf:microsoft/resnet-50.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    repository, revision = match.groups()
    fetch = functools.partial(_fetch, repository, revision)
    if not (config := fetch(CONFIG)):
        raise CycaError(
            f"--ckpt: cannot get the {CONFIG} of {name} from Hugging Face. Check the name and the connection, and for "
            "a private model run `hf auth login`. Or name a folder that holds the model."
        )
    fetch(PROCESSOR)
    if not fetch(WEIGHTS):
        index = fetch(f"{WEIGHTS}.index.json")
        files = sorted(set(_SHARD.findall(index.read_text("utf-8")))) if index else ["pytorch_model.bin"]
        if not all(map(fetch, files)):
            raise CycaError(f"--ckpt: cannot get the {WEIGHTS} of {name}. Download the model, and name its file.")
    return config.parent


def _fetch(repository: str, revision: str | None, file: str) -> Path | None:
    """None where neither the hub nor the cache has it."""
    import huggingface_hub as hub

    download = functools.partial(hub.hf_hub_download, repository, file, revision=revision)
    try:
        plan: Any = download(dry_run=True)
    except Exception:  # each HTTP client has errors of its own
        with contextlib.suppress(OSError, ValueError):
            return Path(download(local_files_only=True))
        return None
    if plan.will_download:
        size = f"{plan.file_size / 1e6:.0f} MB" if plan.file_size >= 1e6 else f"{plan.file_size / 1e3:.1f} kB"
        log.info("Downloading %s of %s from Hugging Face (%s).", file, repository, size)
    try:
        with contextlib.nullcontext() if log.isEnabledFor(logging.INFO) else hub.utils.disable_progress_bars():
            return Path(download())
    except Exception as error:
        raise CycaError(f"Cannot download {file} of {repository} ({explain(error)}). Run the command again.") from None
