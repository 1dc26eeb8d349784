"""The command line: parse, call one function of the API, print. Nothing slow is imported until a command runs."""

from typing import Any

import click
from click.shell_completion import get_completion_class

import cyca
from cyca.cli import evaluation, inference, training
from cyca.cli.shell import choice


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True})
@click.version_option(cyca.__version__, prog_name="cyca")
def main() -> None:
    """Make a vision model trained on one kind of image work on another.

    \b
    Examples:
      cyca demo
      cyca adapt --src sim/ --tgt real/ --ckpt model.pth --out adapted.safetensors
      cyca translate --src sim/ --ckpt g_st.safetensors --out sim-real/
    """


@main.command()
@click.argument("shell", type=choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, options and paths in a shell.

    Source it from your shell's start-up file.

    \b
    Example:
      cyca completion bash > cyca.bash
    """
    completer: Any = get_completion_class(shell)
    click.echo(completer(main, {}, "cyca", "_CYCA_COMPLETE").source())


for _command in (
    inference.translate,
    inference.predict,
    evaluation.evaluate,
    inference.export,
    inference.info,
    training.train,
    training.adapt,
    training.augment,
    training.demo,
):
    main.add_command(_command)

COMMANDS = {**main.commands, **training.train.commands}
for _command in COMMANDS.values():
    for _parameter in _command.params:
        if any(word in (_parameter.metavar or "") for word in ("PATH", "FILE", "DIR")):
            _parameter.type = click.Path(readable=False)  # for completion; the API does the checking
