import pytest
from prefect import Task, flow
from prefect.context import TaskRunContext

from prefect_pulse.tasks.orchestration.task import run_as_task, task


@task("get-task-name")
def get_task_name(prefix: str) -> str:
    context = TaskRunContext.get()
    return prefix + (context.task.name if context else "plain call")


def test_task_is_plain_call_outside_flow_run():
    assert get_task_name("as ") == "as plain call"


def test_task_is_prefect_task_in_flow_run(prefect_api):
    assert flow(lambda: get_task_name("as "), name="caller")() == "as get-task-name"


def test_task_runs_once_and_raises_original_error(prefect_api):
    calls = []

    def raise_error():
        calls.append(1)
        raise KeyError("missing")

    @flow
    def caller():
        with pytest.raises(KeyError):
            run_as_task("failing", raise_error, str)
        return len(calls)

    assert caller() == 1


def test_task_runs_when_prefect_engine_fails(prefect_api, monkeypatch):
    def raise_error(*args, **kwargs):
        raise ConnectionError("the API is down")

    monkeypatch.setattr(Task, "__call__", raise_error)
    assert flow(lambda: get_task_name("as "), name="caller")() == "as plain call"
