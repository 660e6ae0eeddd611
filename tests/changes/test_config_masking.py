import pytest

from prefect_pulse.models.snapshots.files import mask_content


@pytest.mark.parametrize(
    "setting",
    [
        "password = correct horse",
        "password: correct horse",
        "password:\n  horse",
        "password:\r\n  horse\r",
        'password = """\nhorse\n"""',
        "SECRET_KEY = os.environ.get('KEY', 'horse')",
        "SECRET_KEY = (\n    'horse'\n)",
        "SetEnv DB_PASSWORD horse",
        "ENV DB_PASSWORD horse",
        "set $secret horse;",
        'proxy_set_header Authorization "Basic horse";',
        "user admin insecure-password horse",
        "stats auth admin:horse",
        "passwords:\n- horse",
    ],
)
def test_mask_content_masks_whole_value_and_keeps_other_settings(setting):
    other_settings = "port = 5432\nproxy_set_header Host $host;\nproxy_pass http://127.0.0.1:8000;\n"
    masked = mask_content(f"{setting}\n{other_settings}".encode())
    assert "horse" not in masked
    assert masked.endswith(other_settings)
