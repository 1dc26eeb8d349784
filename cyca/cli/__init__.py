"""The command line: parse, call one workflow, print. Nothing slow is imported until a command runs."""

import click

import cyca
from cyca.cli import inference


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True})
@click.version_option(cyca.__version__, prog_name="cyca")
def main() -> None:
    """Make a vision model trained on one kind of image work on another.

    \b
    Example:
      cyca translate --src gta/ --ckpt g_st.safetensors --out gta-real/
    """


for _command in inference.translate, inference.export, inference.info:
    main.add_command(_command)
