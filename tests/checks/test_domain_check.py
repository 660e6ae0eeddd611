from dataclasses import replace

import pytest

from fakes.server import FakeServer, Response
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY
from prefect_pulse.tasks.checks.types import domain
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401


class FakeRegistry(FakeServer):
    """Serves the bootstrap file and the domain records."""

    def __init__(self, now):
        super().__init__()
        self.now, self.responses = now, {}

    def add_domain(self, name, days, **fields):
        events = [
            {"eventAction": "registration", "eventDate": "1995-08-14T04:00:00Z"},
            {"eventAction": "expiration", "eventDate": f"{self.now + days * DAY:%Y-%m-%dT%H:%M:%S}.0Z"},
        ]
        self.responses[name] = Response({"objectClassName": "domain", "events": events} | fields)

    def handle_request(self, request):
        if request.path == "/dns.json":
            bootstrap = Response({"version": "1.0", "services": [[["example", "test"], [f"{self.url}/v1/"]]]})
            return self.responses.get("bootstrap", bootstrap)
        return self.responses.get(request.path.removeprefix("/v1/domain/"), Response("", 404))


@pytest.fixture
def registry(now, monkeypatch):
    with FakeRegistry(now) as server:
        monkeypatch.setattr(domain, "BOOTSTRAP_URL", f"{server.url}/dns.json")
        monkeypatch.setattr(domain, "_bootstrap_cache", {})
        yield server


def probe_domain(probe, name="shop.test", **keys):
    return build_check("domain", domain=name, **keys).run_probe(probe)


@pytest.mark.parametrize(("days", "status"), [(90, "ok"), (20, "warn"), (3, "error"), (-1, "critical")])
def test_status_depends_on_days_to_expiry(probe, registry, days, status):
    registry.add_domain("shop.test", days)
    reading = probe_domain(probe)
    assert (reading.status, reading.metrics["days_left"]) == (status, days)


def test_host_name_resolves_to_registered_parent(probe, registry):
    registry.add_domain("xn--strae-oqa.test", 90)
    registry.responses["www.xn--strae-oqa.test"] = Response("", 400)
    assert probe_domain(probe, "WWW.Straße.test.").data["domain"] == "xn--strae-oqa.test"


def test_unregistered_or_suspended_domain_is_critical(probe, registry):
    assert probe_domain(probe).cause == "not registered"
    registry.add_domain("shop.test", 300, status=["active", "clientHold"])
    reading = probe_domain(probe)
    assert (reading.status, reading.cause) == ("critical", "client hold")


def test_deleted_domain_does_not_resolve_to_registered_suffix(probe, registry):
    registry.add_domain("co.test", 900)
    registry.add_domain("shop.co.test", -1)
    assert probe_domain(probe, "www.shop.co.test").cause == "expired"
    del registry.responses["shop.co.test"]
    assert [probe_domain(probe, "www.shop.co.test").cause for _ in range(2)] == ["not registered"] * 2
    assert probe_domain(replace(probe, saved_state={}), "www.shop.co.test").cause == "not registered"


def test_bootstrap_is_cached_and_survives_outage(probe, registry):
    registry.add_domain("shop.test", 90)
    probe_domain(probe, server=f"{registry.url}/v1")
    assert len(registry.requests) == 1
    probe_domain(probe)
    probe_domain(probe)
    registry.responses["bootstrap"] = Response("", 503)
    assert probe_domain(replace(probe, now=probe.now + 2 * DAY)).status == "ok"
    assert [request.path for request in registry.requests].count("/dns.json") == 2


@pytest.mark.parametrize("response", [Response("", 429), Response("<html>"), None])
def test_server_failure_uses_recent_result_then_is_unknown(probe, registry, response):
    registry.add_domain("shop.test", 90)
    probe_domain(probe)
    registry.responses["shop.test"] = response
    statuses = [probe_domain(replace(probe, now=probe.now + days * DAY)).status for days in (1, 2, 4)]
    assert statuses == ["warn", "warn", "unknown"]
    assert probe_domain(replace(probe, now=probe.now + DAY)).cause == "RDAP unavailable"


def test_missing_expiry_or_server_is_reported(probe, registry):
    registry.responses["shop.test"] = Response({"events": [{"eventAction": "expiration", "eventDate": None}]})
    with pytest.raises(PulseError, match="no valid expiration date"):
        probe_domain(probe)
    with pytest.raises(PulseError, match=r"no RDAP server for \.invalid"):
        probe_domain(probe, "shop.invalid")


@pytest.mark.parametrize("name", ["https://shop.test", "test", "shop.test/../a", "127.0.0.1", "a b.test", ""])
def test_invalid_domain_is_rejected(name):
    assert "not a domain name" in get_config_error("domain", domain=name)
