"""The result of a flow run or of one of its tasks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunResult:
    state_name: str
    """The name of the run's state in Prefect. Every name but `Failed` is a completed state."""
    message: str

    @property
    def is_failed(self) -> bool:
        return self.state_name == "Failed"
