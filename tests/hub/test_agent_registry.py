import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.hub.registry import AgentRegistry, PeerSettings
from prefect_pulse.models.hub.registry_file import TOKEN_FILE, get_api_token, load_registry
from prefect_pulse.tasks.hub.diagnostics import diagnose_hub
from support.polling import find_free_port

AGENT_PULSE_REGISTRY = {
    "agent": "my-agent",
    "port": 18800,
    "apiPort": 18801,
    "peers": {
        "agent-a": {"ip": "192.0.2.10", "port": 18800, "token": "secret-a"},
        "agent-b": {"ip": "192.0.2.11", "port": 18802, "token": "secret-b"},
    },
    "groups": {"all": ["agent-a", "agent-b"]},
}


@pytest.fixture
def load_content(home):
    def load_content(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (home.path / "agent-registry.json").write_bytes(data)
        return load_registry(home)

    return load_content


def build_peer_config(**keys):
    return {"peers": {"a": {"ip": "127.0.0.1", "token": "hunter2-hunter2"} | keys}}


def test_registry_reads_agent_pulse_format_with_secure_defaults(load_content):
    registry = load_content(AGENT_PULSE_REGISTRY)
    assert registry.peers["agent-b"].socket_url == "ws://192.0.2.11:18802"
    assert registry.resolve_recipients("all") == registry.resolve_recipients("*") == ["agent-a", "agent-b"]
    assert registry.resolve_recipients("nobody") is None
    assert not (registry.can_ask("agent-a") or registry.can_ask("nobody") or registry.api_without_token)
    assert "secret-a" not in repr(registry) + mask_secrets("it said secret-a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_registry_reads_windows_encodings(load_content, encoding):
    assert load_content(
        json.dumps(AGENT_PULSE_REGISTRY, indent=2).replace("\n", "\r\n").encode(encoding)
    ) == load_content(AGENT_PULSE_REGISTRY)


def test_registry_ignores_own_entry_in_shared_peer_list(load_content):
    registry = load_content(AGENT_PULSE_REGISTRY | {"agent": "agent-a"})
    assert list(registry.peers) == registry.resolve_recipients("all") == ["agent-b"]


@pytest.mark.parametrize(
    ("content", "host"),
    [
        ({}, "127.0.0.1"),
        (build_peer_config(), "127.0.0.1"),
        (build_peer_config(ip="::1"), "127.0.0.1"),
        (build_peer_config(url="ws://LocalHost:9"), "127.0.0.1"),
        (build_peer_config(ip="192.0.2.1"), ""),
        (build_peer_config(url="wss://far.example"), ""),
        (build_peer_config(ip=None), "127.0.0.1"),
        (build_peer_config(ip="192.0.2.1") | {"listen": "192.0.2.2"}, "192.0.2.2"),
    ],
)
def test_listen_host_is_loopback_unless_a_peer_is_remote(load_content, content, host):
    assert load_content(content).listen_host == host


@pytest.mark.parametrize(
    ("keys", "url"),
    [
        ({"ip": "192.0.2.1"}, "http://192.0.2.1:18789/hooks/a%2Fb"),
        ({"host": "2001:db8::1"}, "http://[2001:db8::1]:18789/hooks/a%2Fb"),
        ({"hookUrl": "https://far.example:9/"}, "https://far.example:9/hooks/a%2Fb"),
        ({"hookUrl": "http://far.example/own/path"}, "http://far.example/own/path"),
        ({"url": "WSS://far.example"}, None),
        ({}, None),
    ],
)
def test_hook_url_defaults_to_gateway_and_never_bypasses_tls(keys, url):
    assert PeerSettings.model_validate({"token": "t"} | keys).build_hook_url("a/b") == url


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'{"agent": "a",\n}', "not JSON"),
        (b"[]", "should be a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * 1_100_000, "larger than 1 MiB"),
        ({"port": 70000}, "port: this should be less than or equal to 65535"),
        ({"port": True}, "port: this should be a number"),
        ({"port": 18801}, "apiPort: 18801 is already"),
        ({"agent": "*"}, "agent: a name must be"),
        ({"api_token": "hunter2-hunter2"}, "did you mean 'apiToken'"),
        ({"apiToken": ""}, "apiToken - a token must be"),
        ({"peers": []}, "peers: this should be an object"),
        ({"tls": {"key": "k.pem"}}, "tls: `key` requires `cert`"),
        ({"conversationTimeout": "soon"}, "conversationTimeout: 'soon' is not a duration"),
        (build_peer_config(token=None), "peers.a.token - this key is required"),
        (build_peer_config(token="hunter2-hunter2\n"), "peers.a.token - a token must be"),
        (build_peer_config(ip="192.0.2.1:80"), "peers.a.ip: '192.0.2.1:80' is not an address"),
        (build_peer_config(url="http://far.example"), "peers.a.url: expected ws://"),
        (
            build_peer_config(hookURL="http://far.example"),
            "peers.a: unknown key 'hookURL'; did you mean 'hookUrl'?",
        ),
        (build_peer_config() | {"groups": {"g": ["b"]}}, "groups.g: 'b' is not a peer"),
        (build_peer_config() | {"groups": {"a": []}}, "groups.a: a peer has this name too"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_registry_error_names_key_without_quoting_token(load_content, content, expected):
    with pytest.raises(PulseError, match=r"agent-registry\.json") as caught:
        load_content(content)
    assert expected in str(caught.value) and "hunter2" not in str(caught.value)


_KEYS = "agent port peers groups tls token ip url hookUrl cert conversationTimeout auditLogPath a"
_OBJECTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("ws://[x:y"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner),
    max_leaves=6,
)


@given(_OBJECTS)
def test_arbitrary_json_validates_or_raises_validation_error(content):
    try:
        registry = AgentRegistry.model_validate(content)
    except ValidationError as error:
        assert error.errors()
    else:
        assert registry.resolve_recipients("*") == list(registry.peers)


def test_environment_variables_supply_missing_keys(load_content, home, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    variables = {"AGENT_NAME": "env", "WS_PORT": "1", "API_PORT": "2", "AUDIT_LOG": "log", "CONV_DIR": "old"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PULSE_{name}", value)
    from_environment = load_registry(home)
    assert (from_environment.agent, from_environment.port, from_environment.api_port) == ("env", 1, 2)
    assert (from_environment.audit_log_path, from_environment.conversations_dir) == (
        tmp_path / "log",
        tmp_path / "old",
    )
    from_file = load_content({"agent": "file", "conversationsDir": "mine"})
    assert (from_file.agent, from_file.port, from_file.conversations_dir) == ("file", 1, home.path / "mine")
    monkeypatch.setenv("PULSE_WS_PORT", "eighty")
    with pytest.raises(PulseError, match="port, from PULSE_WS_PORT"):
        load_registry(home)


def test_pulse_registry_file_is_loaded_and_must_exist(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PULSE_REGISTRY", str(tmp_path / "fleet.json"))
    with pytest.raises(PulseError, match=r"fleet\.json: cannot be read"):
        load_registry(home)
    (tmp_path / "fleet.json").write_text('{"agent": "elsewhere"}')
    assert load_registry(home).agent == "elsewhere"


def test_concurrent_callers_share_one_private_token_unless_configured(load_content, home):
    assert get_api_token(home, load_content({"apiToken": "my-own-token"})) == "my-own-token"
    assert not (home.path / TOKEN_FILE).exists()
    with ThreadPoolExecutor(8) as pool:
        [token] = set(pool.map(get_api_token, [home] * 8, [load_content({})] * 8))
    assert len(token) >= 32 and stat.S_IMODE((home.path / TOKEN_FILE).stat().st_mode) == 0o600


def test_doctor_reports_insecure_ignored_and_invalid_settings(load_content, home, configure):
    runtime = configure()
    assert not list(diagnose_hub(runtime))
    load_content(
        AGENT_PULSE_REGISTRY | {"apiPort": find_free_port(), "role": "x", "tls": {"cert": "missing.pem"}}
    )
    home.registry.chmod(0o644)
    diagnostics = "\n".join(f"{status} {text}" for _, status, text in diagnose_hub(runtime))
    for expected in (
        "chmod 600",
        "keys: role",
        "unencrypted to agent-a",
        "error tls: failed to load the certificate",
        "warn No hub is running",
    ):
        assert expected in diagnostics
