import pytest
from action_harness import ActionHarness, build_action_toml


@pytest.fixture
def open_incident(configure):
    return lambda toml=None, **options: ActionHarness(configure, toml or build_action_toml(), **options)
