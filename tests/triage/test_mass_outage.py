"""An outage whose checks are confirmed over several batches, from the probes to the posts."""

import re
from datetime import timedelta
from itertools import batched

import pytest

from fakes.slack import FakeSlack
from prefect_pulse.blocks.channels.slack.channel import SlackChannel
from prefect_pulse.models.common.times import MINUTE, get_utc_now
from prefect_pulse.tasks.notifications.dispatcher import deliver_pending
from support.simulation import Simulation, build_http_checks

NAMES = [f"check{index:03}" for index in range(180)]
BATCH_COUNT = 3


def run_outage(runtime):
    """Confirm the failures of `NAMES` in `BATCH_COUNT` batches, and deliver each one."""
    simulation = Simulation(runtime, get_utc_now() - 4 * MINUTE)
    for names in batched(NAMES, len(NAMES) // BATCH_COUNT, strict=True):
        simulation.probe_until_confirmed(**dict.fromkeys(names, "critical"))
        assert deliver_pending(runtime, MINUTE) == []


@pytest.mark.parametrize("extra", ["", 'service = "shop"'], ids=["unrelated", "related"])
def test_slack_names_every_check_in_few_posts(configure, monkeypatch, extra):
    monkeypatch.setattr(SlackChannel, "min_post_interval", timedelta())
    with FakeSlack(burst=100) as slack:
        run_outage(configure(slack.to_toml() + build_http_checks(*NAMES, extra=extra)))
    assert set(re.findall(r"check\d+", "\n".join(slack.get_texts()))) == set(NAMES)
    assert len(slack.messages) <= 2 * BATCH_COUNT


def test_channel_without_edits_gets_large_updates(configure, capsys):
    run_outage(configure(build_http_checks(*NAMES, extra='service = "shop"')))
    output = capsys.readouterr().out
    assert set(re.findall(r"check\d+", output)) == set(NAMES)
    assert "check060 is failing, and 59 more" in output and "Diagnosis" not in output
