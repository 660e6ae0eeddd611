import stat

import pytest

from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.web import logins
from support.web_site import BROWSER_HEADERS, LOGIN

PAGES = ("/", "/checks/shop", "/incidents", "/incidents/1", "/briefing", "/system")


def submit_login(site, user=LOGIN[0], password=LOGIN[1], next_path="/", headers=None):
    form = {"user": user, "password": password, "next": next_path}
    return site.anonymous_client.post("/login", data=form, headers=headers)


def get_status_code(site, **options):
    return site.anonymous_client.get("/incidents", **options).status_code


def test_pages_and_actions_require_login(site):
    for path in PAGES:
        response = site.anonymous_client.get(path)
        assert response.status_code == 401 and "shop" not in response.text
        assert response.headers["www-authenticate"].startswith("Basic")
        response = site.anonymous_client.get(path, headers=BROWSER_HEADERS)
        assert response.headers["location"].startswith("/login?next=")
    assert site.anonymous_client.post("/actions/acknowledge", data={"incident": 1}).status_code == 401
    for credentials in ("Basic", "Basic !!!", "Basic /w==", "Bearer x"):
        assert get_status_code(site, headers={"Authorization": credentials}) == 401


def test_form_login_starts_session_and_logout_ends_it(site):
    failure = submit_login(site, password="wrong")
    assert failure.status_code == 401 and "Wrong user name or password" in failure.text
    response = submit_login(site, next_path="/checks/shop?range=7d")
    assert response.headers["location"] == "/checks/shop?range=7d"
    assert "HttpOnly" in response.headers["set-cookie"] and "Secure" not in response.headers["set-cookie"]
    assert get_status_code(site) == 200
    site.anonymous_client.post("/logout")
    assert get_status_code(site) == 401

    assert "Secure" in submit_login(site, headers={"X-Forwarded-Proto": "https"}).headers["set-cookie"]
    for foreign_path in ("//example.invalid", "https://example.invalid", "/\\example.invalid", "/\t/x"):
        assert submit_login(site, next_path=foreign_path).headers["location"] == "/"


def test_login_file_takes_several_users_with_bom_and_crlf(site):
    site.write_logins("\ufeffada:first\r\n\r\n# on call\r\nZoë : pass:wörd \r\n")
    assert get_status_code(site, auth=("ada", "first")) == 200
    assert get_status_code(site, auth=("Zoë", "pass:wörd")) == 200
    assert get_status_code(site, auth=("Zoë", "first")) == 401
    submit_login(site, "Zoë", "pass:wörd")
    assert "Log out Zoë" in site.anonymous_client.get("/").text

    for invalid_text in ("", "ada:", "ada", "ada:one\nada:two"):
        site.write_logins(invalid_text)
        response = site.anonymous_client.get("/", auth=("ada", ""))
        assert response.status_code == 503 and "user:password" in response.text


def test_session_ends_with_own_password_change_tampering_or_expiry(site, monkeypatch):
    submit_login(site)
    site.write_logins(f"{':'.join(LOGIN)}\nbob:added")
    assert get_status_code(site) == 200
    [(name, cookie)] = site.anonymous_client.cookies.items()
    for tampered in ("Ym9i." + cookie.partition(".")[2], cookie[:-1], "..", "a.b.c"):
        assert get_status_code(site, headers={"Cookie": f"{name}={tampered}"}) == 401
    site.write_logins("ada:changed")
    assert get_status_code(site) == 401

    monkeypatch.setattr(logins, "SESSION_LIFETIME_S", -1)
    expired = logins.create_session(site.runtime.home, "ada")
    assert get_status_code(site, headers={"Cookie": f"{name}={expired}"}) == 401


def test_credentials_are_private_and_not_interchangeable(site):
    home, client = site.runtime.home, site.anonymous_client
    prefect_login = tuple(Endpoint.from_local_port(home, 1).auth.split(":", 1))
    assert get_status_code(site, auth=prefect_login) == 401
    assert submit_login(site, *prefect_login).status_code == 401

    token = (home.path / "metrics-token").read_text().strip()
    bearer = {"Authorization": f"Bearer {token}"}
    assert client.get("/metrics", headers=bearer).status_code == 200
    assert {client.get(path, headers=bearer).status_code for path in PAGES} == {401}
    assert client.post("/actions/acknowledge", data={"incident": 1}, headers=bearer).status_code == 401
    assert get_status_code(site, auth=("ada", token)) == 401
    assert client.get("/metrics").status_code == site.client.get("/metrics").status_code == 401

    (home.path / "web-login").unlink()
    [(user, password)] = logins.load_logins(home).items()
    assert submit_login(site, user, password).status_code == 303
    for name in ("web-login", "web-session-key", "metrics-token"):
        assert stat.S_IMODE((home.path / name).stat().st_mode) == 0o600


def test_rate_limit_blocks_address_but_not_sessions_or_other_addresses(site, monkeypatch):
    session = {"Cookie": submit_login(site).headers["set-cookie"].partition(";")[0]}
    site.anonymous_client.cookies.clear()
    for _ in range(logins.MAX_FAILURES_PER_ADDRESS // 2):
        assert submit_login(site, password="wrong").status_code == 401
        assert get_status_code(site, auth=("ada", "wrong")) == 401
    blocked = submit_login(site)
    assert blocked.status_code == 429 and 0 < int(blocked.headers["retry-after"]) <= 301
    assert get_status_code(site, auth=LOGIN) == 429
    assert get_status_code(site, headers=session) == 200
    assert get_status_code(site, auth=LOGIN, headers={"X-Forwarded-For": "192.0.2.1"}) == 200
    monkeypatch.setattr(logins, "FAILURE_WINDOW_S", 0)
    assert get_status_code(site, auth=LOGIN) == 200


def test_rate_limit_has_total_for_all_addresses():
    rate_limit = logins.LoginRateLimit()
    for index in range(logins.MAX_FAILURES_TOTAL):
        assert not rate_limit.get_retry_after_s("new")
        rate_limit.record_failure(str(index))
    assert rate_limit.get_retry_after_s("new")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_change_from_other_origin_is_refused(site, headers):
    assert site.post_action("acknowledge", headers, incident=1).status_code == 403
    assert submit_login(site, headers=headers).status_code == 403
    assert site.client.get("/actions/acknowledge?incident=1").status_code == 405
    assert not site.find_events("incident.acknowledged")
    assert site.post_action("acknowledge", {"Origin": site.url}, incident=1).status_code == 303


def test_every_response_has_security_headers(site):
    for path in ("/", "/login", "/missing", "/static/pulse.css", "/metrics"):
        assert "default-src 'none'" in site.client.get(path).headers["content-security-policy"], path
