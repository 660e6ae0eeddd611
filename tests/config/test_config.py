import pytest

from prefect_pulse.models.alerts.conditional_tasks import compile_condition
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.config.settings import Config
from prefect_pulse.store.config import CONFIG_ERROR
from prefect_pulse.tasks.config import defaults
from prefect_pulse.tasks.reloader import ConfigReloader
from support.simulation import build_http_checks

SITE = build_http_checks("site")


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ('timzone = "UTC"', "timzone: unknown key; did you mean 'timezone'?"),
        ('timezone = "Mars/Olympus"', "timezone: 'Mars/Olympus' is not a time zone"),
        ("[server]\nprot = 1", "server.prot: unknown key; did you mean 'port'?"),
        (
            'quiet_hours = { start = "25:00", end = "7:00" }',
            "quiet_hours.start: '25:00' is not a time of day",
        ),
        ('quiet_hours = { start = "7am", end = "7:00" }', "quiet_hours: start and end are the same"),
        (
            '[maintenance.m]\nstart = "1am"\nend = "2am"\nday = "mon"',
            "maintenance.m.day: unknown key; did you mean 'days'?",
        ),
        ('[maintenance.m]\nstart = "2027-01-02 10:00"\nend = "2027-01-01 10:00"', "end is before start"),
        ('[checks.a]\ntype = "htpp"', "checks.a.type: unknown type 'htpp'; did you mean 'http'?"),
        ('[checks.a]\nurl = "http://a"', "checks.a.type: this key is required; choose from command, cpu"),
        ('[checks.a]\ntype = "http"', "checks.a.url: this key is required"),
        (SITE + 'interval = "5s"', "checks.site.interval: unknown key; did you mean 'every'?"),
        (SITE + 'every = "often"', "checks.site.every: 'often' is not a duration"),
        (SITE + 'severity = "bad"', "checks.site.severity: this should be one of warn, error, critical"),
        (SITE + 'depends_on = "sit"', "unknown check 'sit'; did you mean 'site'?"),
        (SITE + 'depends_on = "site"', "dependency cycle"),
        ('[[checks]]\ntype = "http"', "checks: this should be a table"),
        (
            '[channels.ops]\ntype = "slak"',
            "channels.ops.type: unknown type 'slak'; did you mean 'slack'?",
        ),
        (
            '[channels.ops]\ntype = "slack"\nchanel = "C1"',
            "channels.ops.chanel: unknown key; did you mean 'channel'?",
        ),
        (
            '[channels.ops]\ntype = "slack"\nchannel = "C1"\ntoken = { env = "NO_SUCH" }',
            "token: the environment variable NO_SUCH is not set",
        ),
        ("[brain]\napi_key = []", "brain.api_key: this should be"),
        (SITE + 'python = "custom.py"', "checks.site.python: unknown key here; move it to the top"),
        (SITE + 'keep = "30d"', "checks.site.keep: unknown key here; move it to the top"),
        ('default_channel = "ops"', "default_channel: unknown channel 'ops'"),
        ("[brain]\nbudget = 5", "brain.budget: unknown key; did you mean 'monthly_budget_usd'?"),
        ('[tasks.t]\nwhen = "a <"\nprompt = "?"', "tasks.t.when: 'a <' is not an expression"),
        ('python = "nowhere.py"', "nowhere.py: FileNotFoundError"),
        ('python = "~nobody-here/a.py"', "python: failed to load"),
        ('[channels.ops]\nblock = "slak-channel/ops"', "did you mean 'slack-channel'?"),
        ("keep = 30", "keep: retention must be at least 1 day"),
        ('watchdog_url = "hc-ping"', "watchdog_url: expected a URL"),
        ('[tasks.t]\nwhen = "status == error"\nprompt = "?"', "put quotes around the status"),
        ("[checks.a\n", "invalid TOML"),
        (SITE + "every = 5m", 'in straight quotes, like "5m"'),
        (SITE + r'matches = "\d+"', "in single quotes"),
        (
            SITE + 'watchdog_url = "http://a"',
            "checks.site.watchdog_url: unknown key here; move it to the top",
        ),
        ('[checks.nas.lan]\ntype = "disk"', 'needs quotes, like [checks."nas.lan"]'),
        ('[tasks.t]\nwhen = "status == ERROR"\nprompt = "?"', "as in status == 'error'"),
    ],
)
def test_config_error_names_key_and_cause(configure, toml, expected):
    with pytest.raises(ConfigError) as caught:
        configure(toml).resolved.validate_all()
    assert expected in str(caught.value)


def test_config_accepts_bom_and_crlf():
    assert Config.parse_toml(b"\xef\xbb\xbf" + SITE.replace("\n", "\r\n").encode()) == Config.parse_toml(
        SITE.encode()
    )


def test_env_reference_strips_trailing_carriage_return(configure, monkeypatch):
    monkeypatch.setenv("PORT", "22\r")
    runtime = configure('[checks.a]\ntype = "tcp"\nhost = "nas:22"\nport = { env = "PORT" }')
    assert runtime.resolved.checks["a"].address == "nas:22"


def test_condition_normalizes_only_status_literals():
    condition = compile_condition("status == 'Warning' and json.status == 'OK'")
    assert condition({"status": "warn", "json": {"status": "OK"}})


def test_empty_ignore_pattern_is_dropped(configure):
    assert (
        not configure('[checks.a]\ntype = "log"\npath = "a"\nignore = ""').resolved.checks["a"].rules.ignore
    )


def test_config_rejects_non_utf8_file():
    with pytest.raises(ConfigError, match="invalid UTF-8"):
        Config.parse_toml(SITE.encode("utf-16"))


def test_initial_config_lists_default_checks(configure, home):
    default_checks = configure("").resolved.checks
    home.config.unlink()
    assert defaults.write_initial_config(home)
    assert not defaults.write_initial_config(home)
    assert configure(home.config.read_text()).resolved.checks == default_checks
    assert {"disk", "memory", "tasks"} <= set(default_checks)


def test_explicit_checks_replace_defaults_with_warning(configure):
    resolved = configure(SITE + '[checks.ram]\ntype = "memory"').resolved
    assert list(resolved.checks) == ["site", "ram"]
    assert "disk, tasks" in defaults.list_config_warnings(resolved)[0]


def test_channel_without_token_has_warning(configure, monkeypatch):
    channel = '[channels.ops]\ntype = "Slack"\nchannel = "C0123456"\n'
    monkeypatch.delenv("SLACK_BOT_TOKEN", raising=False)
    [warning] = defaults.list_token_warnings(configure(channel).config)
    assert "ops has no token" in warning and "SLACK_BOT_TOKEN" in warning
    assert mask_secrets(warning) == warning
    assert not defaults.list_token_warnings(configure(channel + 'token = "xoxb-inline"').config)
    monkeypatch.setenv("SLACK_BOT_TOKEN", "xoxb-exported")
    assert not defaults.list_token_warnings(configure(channel).config)


def test_reloader_keeps_last_valid_config_after_invalid_edit(configure, home):
    runtime = configure(SITE)
    reloader = ConfigReloader(runtime)

    def save_config(toml):
        home.config.write_text(toml)
        reloader.poll_config()
        reloader.poll_config()
        with runtime.store.read_transaction() as db:
            return list(runtime.resolved.checks), CONFIG_ERROR.get(db)

    assert save_config(build_http_checks("a", "b")) == (["a", "b"], None)
    assert save_config(SITE + "evry = 1") == (
        ["a", "b"],
        "pulse.toml: checks.site.evry: unknown key; did you mean 'every'?",
    )
    assert save_config("") == (["a", "b"], "pulse.toml: the file is missing or empty")
    assert save_config(SITE) == (["site"], None)


def test_reloader_ignores_partially_saved_file(configure, home):
    runtime = configure(SITE)
    reloader = ConfigReloader(runtime)
    for content in ("", SITE):
        home.config.write_text(content)
        reloader.poll_config()
        assert list(runtime.resolved.checks) == ["site"]
