"""The command line: parse, call one workflow, print. Nothing slow is imported until a command runs."""

import click

import cyca
from cyca.cli import inference, training


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True})
@click.version_option(cyca.__version__, prog_name="cyca")
def main() -> None:
    """Make a vision model trained on one kind of image work on another.

    \b
    Examples:
      cyca demo
      cyca adapt --src sim/ --tgt real/ --ckpt model.pth --out adapted.safetensors
      cyca translate --src gta/ --ckpt g_st.safetensors --out gta-real/
    """


for _command in (
    inference.translate,
    inference.predict,
    inference.evaluate,
    inference.export,
    inference.info,
    training.train,
    training.adapt,
    training.augment,
    training.demo,
):
    main.add_command(_command)
