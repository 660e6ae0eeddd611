import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.masking import mask_data, mask_secrets, register_secret


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("login password=hunter2 failed", "login password=*** failed"),
        ("DB_PASSWORD: hunter2", "DB_PASSWORD: ***"),
        ('{"api_key": "two words", "a": 1}', '{"api_key": ***, "a": 1}'),
        (r'{"log": "{\"secret\":\"hunter2\"}"}', r'{"log": "{\"secret\":***}"}'),
        ("Authorization: Bearer abc.DEF-123", "Authorization: Bearer ***"),
        ("sent bearer abc.DEF-123 to it", "sent bearer *** to it"),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: Basic ***"),
        ("postgres://app:pw@db/x", "postgres://app:***@db/x"),
        ("redis://:p@ss@cache:6379", "redis://:***@cache:6379"),
        ("GET /a?access_token=abc123&b=1", "GET /a?access_token=***&b=1"),
        ("run --password hunter2 --fast", "run --password *** --fast"),
        ("key xoxb-1234567890-abcdef leaked", "key *** leaked"),
        ("/bot123456789:" + "A" * 35 + "/send", "/bot***/send"),
        ("Authorization: ApiKey hunter2", "Authorization: ApiKey ***"),
        ("Set-Cookie: theme=dark; sid=hunter2", "Set-Cookie: ***"),
        ("password=b'hunter2' map[Token:[a b]]", "password=*** map[Token:***]"),
        ("password=hun&ter2", "password=***"),
        (
            "postgres://me@corp:p/ss@db and app:hunter2@tcp(db:3306)",
            "postgres://me@corp:***@db and app:***@tcp(db:3306)",
        ),
        (
            'SECRET_KEY_BASE=a AccountKey=b; {"pass":"c"} API key: d',
            'SECRET_KEY_BASE=*** AccountKey=***; {"pass":***} API key: ***',
        ),
        ("<password>x</password> WITH PASSWORD 'x'", "<password>***</password> WITH PASSWORD ***"),
        ("curl -s -u me:x a; mysql -P 1 -px", "curl -s -u me:*** a; mysql -P 1 -p***"),
        ("\x1b[36mpassword\x1b[0m=hunter2", "password=***"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\n-----END RSA PRIVATE KEY----- x", "*** x"),
    ],
)
def test_secrets_are_masked(text, masked):
    assert mask_secrets(text) == masked
    assert mask_secrets(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Failed password for root from 10.0.0.1",
        "missing bearer token in request",
        "cannot open /etc/passwd: Permission denied",
        "failed to refresh token: connection refused",
        "collectors.mail.password: this key is required",
        '{"url":"http://db:5432","user":"a@b.c"}',
        "PWD=/home/bob sk-learn-worker-1.service npm_config_registry_url",
        "used 1200 tokens: fine",
        "http://db:5432/path and me@example.com",
        "disk-space-advisor and task-scheduler-service",
    ],
)
def test_ordinary_text_is_not_masked(text):
    assert mask_secrets(text) == text


def test_registered_secret_is_masked_in_any_context():
    register_secret("correct-horse")
    assert mask_secrets("said correct-horse!") == "said ***!"


def test_mask_data_masks_secret_keys_and_returns_json_values():
    data = {
        "user": {"Password": "x", "urls": ["a://b:c@d"]},
        "tests_pass": 5,
        "a://b:***@d": 1,
        "odd": {1},
        "nan": float("nan"),
    }
    assert mask_data(data) == {
        "user": {"Password": "***", "urls": ["a://b:***@d"]},
        "tests_pass": 5,
        "a://b:***@d": 1,
        "odd": [1],
        "nan": None,
    }


@given(st.text(max_size=30), st.from_regex(r"[A-Za-z0-9]{12}", fullmatch=True), st.text(max_size=30))
def test_password_is_masked_in_arbitrary_text(before, secret, after):
    assert f"password={secret}" not in mask_secrets(f"{before} password={secret} {after}")
