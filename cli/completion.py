"""`pulse completion`."""

from typing import Literal

from . import app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell's completion script. Save it to a file, and again after each upgrade.

    bash: pulse completion bash > ~/.pulse-completion.bash, and source that file in ~/.bashrc

    zsh: pulse completion zsh > ~/.zfunc/_pulse, with ~/.zfunc in fpath

    fish: pulse completion fish > ~/.config/fish/completions/pulse.fish
    """
    print(app.generate_completion(shell=shell))
