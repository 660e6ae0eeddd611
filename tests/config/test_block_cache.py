import threading
import time

import pytest
from prefect import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

from fakes.anthropic import DIAGNOSIS, FakeAnthropic
from prefect_pulse.blocks.brain import Brain
from prefect_pulse.blocks.channels import load_channel_class
from prefect_pulse.blocks.collectors import get_collector_class
from prefect_pulse.models.brain.errors import ModelCallError
from prefect_pulse.tasks.brain.conversation import ModelRequest, call_model
from prefect_pulse.tasks.config import block_cache


@pytest.fixture(autouse=True)
def expire_cache_immediately(monkeypatch):
    monkeypatch.setattr(block_cache, "CACHE_TTL_S", 0)
    monkeypatch.setattr(block_cache, "RELOAD_WAIT_S", 30)


@pytest.fixture
def save_block(prefect_api, monkeypatch):
    """Return a function that saves a Block and returns the TOML line that refers to it."""
    monkeypatch.setenv("PREFECT_API_URL", PREFECT_API_URL.value())
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", PREFECT_API_AUTH_STRING.value())

    def save_block(block):
        block.save("edited", overwrite=True)
        return f'block = "{block.get_block_type_slug()}/edited"\n'

    return save_block


def test_corrected_api_key_applies_to_next_call(configure, save_block):
    request = ModelRequest("test", "", "Why?")
    with FakeAnthropic() as model:
        runtime = configure("[brain]\n" + save_block(Brain(base_url=model.url, api_key="a-mistyped-key")))
        with pytest.raises(ModelCallError, match="401"):
            call_model(runtime, request)
        save_block(Brain(base_url=model.url, api_key=model.key))
        assert call_model(runtime, request).text == DIAGNOSIS


def test_corrected_token_applies_to_channel_and_collector(configure, save_block):
    def save_blocks(token):
        channel = save_block(load_channel_class("slack")(token=token, channel="C0123456"))
        collector = save_block(get_collector_class("clickup")(token=token))
        return f'[briefing]\nchannel = "ops"\n[channels.ops]\n{channel}[collectors.todo]\n{collector}'

    resolved = configure(save_blocks("xoxb-mistyped-token")).resolved
    assert resolved.get_channel("ops") is resolved.get_channel("ops")
    assert resolved.build_collector("todo") is not resolved.build_collector("todo")
    save_blocks("xoxb-corrected-token")
    for block in (resolved.get_channel("ops"), resolved.build_collector("todo")):
        assert block.token.get_secret_value() == "xoxb-corrected-token"


def test_cached_block_is_used_while_reload_fails_or_hangs():
    block, release, load_times = Brain(), threading.Event(), []

    def load_block():
        load_times.append(time.monotonic())
        if len(load_times) == 2:
            raise ConnectionError
        if len(load_times) == 3:
            release.wait(60)
        return block

    cached = block_cache.CachedBlock(load_block)
    assert all(cached.get_block() is block for _ in range(5))
    assert time.monotonic() - load_times[0] < 10 and len(load_times) <= 3
    release.set()


def test_saved_block_keeps_models_and_hides_their_keys(configure, save_block):
    model = {"api": "openai", "model": "gpt-5", "api_key": "hidden-model-key"}
    block = Brain(models={"gpt": model}, fallbacks="gpt", purposes={"chat": "gpt"})
    (loaded,) = configure("[brain]\n" + save_block(block)).resolved.brain.select_models("chat")
    assert loaded.settings.resolved_api_key == "hidden-model-key"
    with get_client(sync_client=True) as client:
        document = client.read_block_document_by_name("edited", "pulse-brain", include_secrets=False)
    assert "hidden-model-key" not in str(document.data)
