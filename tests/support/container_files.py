"""Reads the Dockerfile, so that tests run its commands without a container engine."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def get_instruction(keyword, substring=""):
    """Return the arguments of the Dockerfile's only `keyword` instruction that contains `substring`."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    [line] = [line for line in lines if line.startswith(f"{keyword} ") and substring in line]
    return line.removeprefix(f"{keyword} ")
