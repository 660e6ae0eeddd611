import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import MINUTE
from prefect_pulse.models.metrics.csv_series import parse_series
from prefect_pulse.tasks.monitor.metric_replay import read_series

TIME = datetime(2024, 2, 13, 13, 30, tzinfo=UTC)
FIRST, SECOND = "2024-02-13 13:30:00", "2024-02-13 13:31:00"
HOME_ASSISTANT = f"""entity_id,state,last_changed
sensor.a,unavailable,2024-02-13T13:29:00.000Z
sensor.a,1.5,{FIRST}Z
sensor.a,2,{SECOND}Z
"""


def parse_values(*cells, delimiter=";", **options):
    rows = (f'{TIME + index * MINUTE}{delimiter}"{cell}"' for index, cell in enumerate(cells))
    return [sample.value for sample in parse_series("\n".join(rows), UTC, **options).samples]


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"{FIRST},1.5\n{SECOND},2", [1, 2]),
        (f'sep=;\r\n"Time";"CPU, total"\r\n{FIRST};1,5\r\n{SECOND};2\r\n', [3, 4]),
        (f"Export\nCreated,2024-03-01\n\ntime\tload\n{FIRST}\t1,5 %\n{SECOND}\t2 %\nTotal\t3,5", [5, 6]),
        (f"time,value\n{SECOND},2\n2024-02-13 13:30:30,NaN\n2024-02-13 13:30:10,\n{FIRST},1.5", [5, 2]),
        (f'time,note,value\n{FIRST},"two\nlines",1.5\n{SECOND},,2', [2, 4]),
        (f",time,load\n0,{FIRST},1.5\n1,{SECOND},2", [2, 3]),
        ("Datum;Uhrzeit;Wert\n13.02.2024;13:30;1,5\n13.02.2024;13:31;2", [2, 3]),
        (
            "__name__,instance,timestamp,value\nup,10.0.0.1:80,1707831000,1.5\nup,10.0.0.1:80,1707831060,2",
            [2, 3],
        ),
        (f"_start,_time,_value\n2024-01-01,{FIRST},1.5\n2024-01-01,{SECOND},2", [2, 3]),
        (f"{FIRST} 1.5\n{SECOND} 2", [1, 2]),
        (HOME_ASSISTANT, [3, 4]),
    ],
)
def test_file_layout(text, lines):
    assert parse_series(text, UTC).samples == [(lines[0], TIME, 1.5), (lines[1], TIME + MINUTE, 2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_file_encoding(tmp_path, encoding):
    path = tmp_path / "series.csv"
    path.write_text(f"{FIRST},1.5 °C\n", encoding)
    assert read_series(path, UTC).samples == [(1, TIME, 1.5)]


@pytest.mark.parametrize(
    "text",
    [
        "2024-02-13T14:30:00+01:00",
        "2024-02-13 13:30:00 UTC",
        "2024-02-13 14:30:00 +0100 CET",
        "2024-02-13 08:30:00 EST",
        "2024/02/13 13:30",
        "1707831000",
        "1707831000.000",
        "1707831000000",
        "1707831000000000000",
        "20240213133000",
        "45335.5625",
        "2/13/2024 1:30:00 PM",
        "13/02/24 13:30",
        "13.02.2024, 13:30:00",
        "13-Feb-2024 13:30",
        "13/Feb/2024:13:30:00 +0000",
        "Feb 13, 2024 @ 13:30:00.000",
        "Tue, 13 Feb 2024 13:30:00 GMT",
        "Tue Feb 13 13:30:00 2024",
    ],
)
def test_time_format(text):
    assert parse_series(f'time,value\n"{text}",1', UTC).samples[0].time == TIME


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "2.5"], [1.234, 2.5]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1 234,5", "\u22122", "1,5e3"], [1234.5, -2, 1500]),
        (["850 ms", "1.2 s", "900ms"], [850, 1200, 900]),
        (["512 MiB", "1.5 GiB", "0 B", "1 MiB"], [512, 1536, 0, 1]),
        (["900", "1.2 K", "#N/A", "800"], [900, 1200, 800]),
    ],
)
def test_number_format(cells, expected):
    assert parse_values(*cells) == pytest.approx(expected)


def test_ambiguous_number_requires_option():
    with pytest.raises(PulseError, match=r"line 2: '1\.234' may .* --decimal"):
        parse_values("987", "1.234")
    assert parse_values("987", "1.234", decimal="comma") == [987, 1234]
    assert parse_values("987", "1.234", delimiter=",") == [987, 1.234]


def test_ambiguous_date_is_inferred_or_requires_option():
    text = "01/02/2024,1\n01/03/2024,2\n"
    with pytest.raises(PulseError, match=r"line 1: '01/02/2024' may .* --date-order"):
        parse_series(text, UTC)
    assert parse_series(text, UTC, date_order="dmy").samples[0].time.month == 2
    assert parse_series(text + "01/13/2024,3", UTC).samples[0].time.month == 1
    hourly = "".join(f"0{day}/02/2024 {hour}:00,1\n" for day in (1, 2) for hour in range(24))
    assert {sample.time.month for sample in parse_series(hourly, UTC).samples} == {2}


def test_repeated_hour_at_end_of_daylight_saving_time_stays_in_order():
    text = "".join(f"2024-10-27 {clock},1\n" for clock in ("02:00", "02:30", "02:00", "02:30", "03:00"))
    assert [sample.line for sample in parse_series(text, ZoneInfo("Europe/Berlin")).samples] == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (f"time,cpu,Memory\n{FIRST},1,7", "memory"),
        (f"{FIRST},1,7", "3"),
        (f"{HOME_ASSISTANT}sensor.b,7,2024-02-13T13:35:00Z", "sensor.b"),
        (f"time,host,value\n{FIRST},a,1\n{FIRST},b,7", "b"),
    ],
)
def test_several_series_require_column(text, column):
    with pytest.raises(PulseError, match=f"(?i)it has 2 series; pass --column .*'{column}'"):
        parse_series(text, UTC)
    assert [sample.value for sample in parse_series(text, UTC, column=column).samples] == [7]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"{SECOND},high", "line 3: 'high' is not a number"),
        (f"{SECOND},1,5", "line 3 has 3 fields"),
        (f'{SECOND},"1,5"', "line 3: '1,5' is not a number with a decimal point"),
        (f"{SECOND},2 GB", "line 3: the unit of '2 GB'"),
        (f'{SECOND},"2\n{SECOND},3', "line 3: a quote is not closed"),
        ("2024-02-30 13:31:00,2", "line 3: .* is not a valid time"),
    ],
)
def test_invalid_row_is_refused_with_its_line(row, message):
    with pytest.raises(PulseError, match=message):
        parse_series(f"time,value\n{FIRST},1.5 ms\n{row}", UTC)


def test_replay_prints_anomalies_without_importing_prefect(pulse, home, monkeypatch):
    values = [40, 90] * 70 + [840, 40]
    rows = [f"{TIME + index * MINUTE},{value}" for index, value in enumerate(values)]
    (home.path / "series.csv").write_text("\n".join(["time,latency_ms", *reversed(rows)]))
    assert "142 samples of latency_ms: 1 anomaly." in pulse("replay", "series.csv", "--metric").stdout
    assert "cannot read missing.csv" in pulse("replay", "missing.csv", "--metric").stderr
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = pulse("replay", "series.csv", "--metric", "--json")
    record = json.loads(result.stdout)
    assert datetime.fromisoformat(record.pop("time")) == TIME + 140 * MINUTE
    assert record == {
        "line": 3,
        "kind": "spike",
        "value": 840,
        "usual_low": 40,
        "usual_high": 90,
        "message": "latency 840 ms; usually 40 to 90 ms",
    }
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "cyclopts" in imported
    assert imported.isdisjoint({"prefect", "torch", "dateparser"})
