import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument
from typer.completion import completion_init, get_completion_script, shell_complete

from zoo.cli.output import say_lines
from zoo.flags import one_of

VARIABLE = "_ZOO_COMPLETE"  # The script sets it when it asks for words.
EXAMPLES = ('eval "$(zoo completion bash)"', "zoo completion fish > ~/.config/fish/completions/zoo.fish")
_SHELLS = ("bash", "zsh", "fish")


def command(
    shell: Annotated[str, Argument(metavar="[SHELL]", help="bash, zsh or fish. Default: $SHELL.")] = "",
) -> int:
    """Print the script that lets a shell complete zoo's commands, options and models."""
    name = one_of("SHELL", shell or Path(os.environ.get("SHELL", "bash")).name, _SHELLS)
    say_lines(get_completion_script(prog_name="zoo", complete_var=VARIABLE, shell=name).splitlines())
    return 0


def answer(group: Any) -> int:
    completion_init()
    return shell_complete(group, {}, "zoo", VARIABLE, os.environ[VARIABLE])
