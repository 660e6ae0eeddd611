import re
from pathlib import Path

import prefect_pulse
from prefect_pulse.models.events import EVENT_CATEGORIES

EVENT_TYPE_LITERAL = re.compile(r'(?:_event\(\s*(?:db,)?|event_type(?:, \w+)? =|_EVENT =) ?f?"(\w+)\.')


def test_every_recorded_event_type_has_a_category():
    root = Path(prefect_pulse.__file__).parent
    files = [
        file
        for name in ("tasks", "flows", "deployments", "store", "models")
        for file in (root / name).rglob("*.py")
    ]
    categories = {name for file in files for name in EVENT_TYPE_LITERAL.findall(file.read_text())}
    assert "alert" in categories and categories - EVENT_CATEGORIES == set()
