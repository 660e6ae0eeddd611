"""Log excerpts in the formats of widely used programs. The messages and labels were written by a model."""

import json
import re

import pytest

from prefect_pulse.models.logs.assembler import LogRules, RecordAssembler
from prefect_pulse.models.logs.levels import LogLevel
from prefect_pulse.models.logs.prefilter import find_server_error_candidates

TIME = "2027-01-04 10:00:00"
ISO_TIME = "2027-01-04T10:00:00.123Z"
SYSLOG = "Jan  4 10:00:00 nas"

# Each template gives one alert with a 5xx status and none with another, although it names an error page.
ACCESS_TEMPLATES = {
    "envoy": f'[{ISO_TIME}] "GET /error HTTP/2" @ UF 0 91 512 - "-" "curl/8" "7f" "shop" "10.0.0.5:80"',
    "gin": '[GIN] 2027/01/04 - 10:00:00 | @ |     1.2ms |       192.0.2.7 | GET      "/error"',
    "gin-color": '[GIN] 2027/01/04 - 10:00:00 |\x1b[97;41m @ \x1b[0m| 1ms | ::1 | GET "/error"',
    "squid": "1799056800.123    512 ::1 TCP_MISS/@ 4120 GET http://a.test/error - HIER_DIRECT/10.0.0.5 -",
    "morgan": "GET /error?state=failed @ 3.120 ms - 512",
    "morgan-color": "\x1b[0mGET /error \x1b[31m@\x1b[0m 3.120 ms - 12\x1b[0m",
    "rails": "I, [2027-01-04T10:00:00.1 #812]  INFO -- : [7f] Completed @ Reason Phrase in 512ms",
    "serilog": "[10:00:00 INF] HTTP GET /error responded @ in 3.1200 ms",
    "uwsgi": "[pid: 8|app: 0|req: 2/2] 192.0.2.7 () {46 vars in 512 bytes} [Mon Jan  4 10:00:00 2027] "
    "POST /error => generated 291 bytes in 3 msecs (HTTP/1.1 @) 2 headers in 84 bytes",
    "gitea": "2027/01/04 10:00:00 ...eb/routing/logger.go:102:func1() [I] router: completed GET /error "
    "for 192.0.2.7:0, @ Reason in 3.1ms",
    "heroku": f'{ISO_TIME} heroku[router]: at=info method=GET path="/error" dyno=web.1 status=@ bytes=512',
    "cloudflare": '{"ClientRequestMethod":"GET","ClientRequestURI":"/error","EdgeResponseStatus":@}',
    "uvicorn": 'INFO:     192.0.2.7:50112 - "GET /error HTTP/1.1" @ Reason',
    "tornado": "[I 270104 10:00:00 web:2348] @ GET /error (192.0.2.7) 3.12ms",
    "aws-alb": f'https {ISO_TIME} app/shop/7f 192.0.2.7:5011 10.0.0.5:80 0.0 0.1 0.0 @ - 34 512 "GET '
    'https://a.test:443/error HTTP/1.1" "curl/8"',
    "cloudfront": "2027-01-04\t10:00:00\tFRA2\t512\t192.0.2.7\tGET\ta.cloudfront.net\t/error\t@\t-\tError",
    "pino-http": '{"level":30,"req":{"method":"GET"},"res":{"statusCode":@},"msg":"request errored"}',
    "ecs": '{"log.level":"info","message":"served","http":{"response":{"status_code":@}}}',
    "logfmt": "ts=1 level=info msg=served method=GET path=/error status=@",
    "traefik": '{"DownstreamStatus":@,"RequestMethod":"GET","RequestPath":"/error","level":"info","msg":""}',
    "haproxy": f"{SYSLOG} haproxy[8]: 192.0.2.7:5011 [04/Jan/2027:10:00:00.123] https~ web/web1 0/0/1/12/13 "
    '@ 512 - - ---- 1/1/0/0/0 0/0 "GET /error HTTP/1.1"',
    "iis": f"{TIME} 10.0.0.5 GET /error.aspx - 443 - 192.0.2.7 Mozilla/5.0+(X11) - @ 0 0 512",
    "nginx-proxy-manager": '[04/Jan/2027:10:00:00 +0000] - @ @ - GET https a.test "/jobs?state=failed"',
}

# The first excerpt of each program gives one alert, and the second gives none.
PROGRAM_EXCERPTS = {
    "redis": (
        "8:M 04 Jan 2027 10:00:00.123 # Can't save in background: fork: Cannot allocate memory",
        "8:M 04 Jan 2027 10:00:00.123 * Background saving started by pid 512",
    ),
    "coredns": (
        "[ERROR] plugin/errors: 2 a.test. A: read udp 10.0.0.5:5011->192.0.2.53:53: i/o timeout",
        '[INFO] 10.0.0.5:5011 - 512 "A IN error.test. udp 41 false 512" NOERROR qr,rd,ra 68 0.0001s',
    ),
    "rabbitmq": (
        f"{TIME}.123456+00:00 [error] <0.812.0> closing AMQP connection\n"
        f"{TIME}.123456+00:00 [info] <0.812.0> connection closed",
        f"{TIME}.123456+00:00 [notice] <0.812.0> Recovered 2 failed queues",
    ),
    "tomcat-de": (
        "04-Jan-2027 10:00:00.123 SCHWERWIEGEND [main] org.apache.catalina.Server.start Port belegt",
        "04-Jan-2027 10:00:00.123 WARNUNG [main] org.apache.catalina.Server.start lookup failed",
    ),
    "java-fr": (
        "janv. 04, 2027 10:00:00 AM shop.Cart save\nGRAVE: base indisponible",
        "janv. 04, 2027 10:00:00 AM shop.Cart save\nINFOS: 2 failed jobs requeued",
    ),
    "java-ja": ("重大: 接続できません", "情報: 2 failed jobs requeued"),
    "postgresql-de": (
        f"{TIME}.123 CET [812] FEHLER:  Verklemmung\n{TIME}.123 CET [812] ANWEISUNG:  SELECT failed",
        f"{TIME}.123 CET [812] HINWEIS:  Tabelle failed existiert bereits",
    ),
    "postgresql-fr": (f"{TIME} CET [812] ERREUR:  division par zéro", f"{TIME} CET [812] ATTENTION:  failed"),
    "postgresql-ru": (f"{TIME} MSK [812] app@db ВАЖНО:  отказ", f"{TIME} MSK [812] СООБЩЕНИЕ:  failed"),
    "libstdc++": (
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  vector::at",
        "waiting for the workers to terminate",
    ),
    "python-task-group": (
        f"{TIME} INFO starting\n  + Exception Group Traceback (most recent call last):\n"
        '  |   File "app.py", line 9, in <module>\n  | ExceptionGroup: 2 tasks (2 sub-exceptions)',
        f"{TIME} INFO starting\n  options: errors=strict",
    ),
    "ruby": ("sync.rb:12:in 'Net::HTTP#get': deadline passed (Net::ReadTimeout)", "sync.rb:12: loaded"),
    "rust": (
        "thread 'main' (812) panicked at src/a.rs:4:1:\nmissing key\nstack backtrace:\n"
        "   0: core::panicking::panic_fmt\nnote: Some details are omitted, run with `RUST_BACKTRACE=full`",
        "thread 'main' started",
    ),
    "anyhow": ("Error: sync stopped\n\nCaused by:\n    Connection refused (os error 111)", "Caused by:"),
    "dotnet": (
        "[10:00:00 ERR] Query stopped\nNpgsql.NpgsqlException (0x80004005): Failed to connect\n   at A.B()",
        "[10:00:00 WRN] Query stopped\nNpgsql.NpgsqlException (0x80004005): Failed to connect\n   at A.B()",
    ),
    "clickhouse": (
        "2027.01.04 10:00:00.1 [ 8 ] {} <Error> TCPHandler: stopped\n\n0. DB::Exception::Exception() @ 0x0c",
        "2027.01.04 10:00:00.1 [ 8 ] {} <Information> Application: 2 failed merges",
    ),
    "nestjs": (
        "[Nest] 7  - 01/04/2027, 10:00:00 AM   ERROR [Jobs] Queue stalled",
        "[Nest] 7  - 01/04/2027, 10:00:00 AM     LOG [Jobs] Removed 3 failed jobs",
    ),
    "qbittorrent": ("(C) 2027-01-04T10:00:00 - Port is in use", "(C) 2027 The qBittorrent project"),
    "opentelemetry": ('{"SeverityNumber":17,"Body":"stalled"}', '{"SeverityNumber":9,"Body":"failed"}'),
    "slog": ('{"level":8,"message":"stalled"}', '{"level":0,"message":"started"}'),
    "java-json": ('{"level":1000,"message":"stalled"}', '{"level":800,"message":"failed"}'),
    "gelf": ('{"level":0,"short_message":"stalled"}', '{"level":6,"short_message":"failed"}'),
    "windows-events": (
        '{"ProviderName":"disk","Level":2,"Message":"bad block"}',
        '{"ProviderName":"disk","Level":3,"Message":"failed once"}',
    ),
    "shell": ("ATTENTION: backup failed", "INFO GET /report 512 ms"),
    "job-status": ('{"msg":"sync","status":503}', '{"level":"info","msg":"sync","status":503}'),
}

SYSTEM_FAILURES = [
    "kernel: md/raid:md0: raid level 5 active with 2 out of 3 devices, algorithm 2",
    "kernel: XFS (dm-0): Metadata corruption detected at xfs_buf_ioend+0x51",
    "/usr/sbin/smartd[3]: Device: /dev/sdb [SAT], 2 Offline uncorrectable sectors",
    "zed[8]: eid=31 class=statechange pool='tank' vdev=sdc1 vdev_state=UNAVAIL",
    "zed[8]: eid=32 class=checksum pool='tank' vdev=sdc1 size=4096",
    "mdadm[8]: DegradedArray event detected on md device /dev/md0",
    "mdadm[8]: Fail event detected on md device /dev/md0, component device /dev/sdb1",
    "mdadm[8]: SparesMissing event detected on md device /dev/md0",
    "lvm[8]: WARNING: Device #1 of raid1 array, vg-data, has failed.",
    "smartd[8]: Device: /dev/sdb [SAT], 16 Currently unreadable (pending) sectors",
    "smartd[8]: Device: /dev/sdb [SAT], 2 Offline uncorrectable sectors",
    "kernel: WARNING: Pool 'tank' has encountered an uncorrectable I/O failure and has been suspended.",
    "kernel: md/raid1:md0: Disk failure on sdb1, disabling device.",
    "kernel: [81234.6] EXT4-fs (sda1): Remounting filesystem read-only",
    "kernel: BTRFS info (device sda1: state E): forced readonly",
    "kernel: XFS (sda1): Log I/O Error Detected. Shutting down filesystem",
]
ROUTINE_SYSTEM_LINES = [
    "kernel: md/raid1:md1: active with 2 out of 2 mirrors",
    "zed[8]: eid=30 class=statechange pool='tank' vdev=sdc1 vdev_state=ONLINE",
    "mdadm[8]: RebuildFinished event detected on md device /dev/md0",
    "smartd[8]: Device: /dev/sdb [SAT], No more Currently unreadable (pending) sectors",
    "kernel: EXT4-fs (sda1): re-mounted. Opts: errors=remount-ro. Quota mode: none.",
    "sshd[8]: Invalid user DegradedArray event from 192.0.2.9",
]


def parse_alerts(text, system=False):
    """Return the alerting records, asserting that the prefilter does not change them."""
    results = []
    for match in ([], [re.compile("(?!)")]):  # with a pattern to match, every line is parsed
        assembler = RecordAssembler(LogRules(match=match, system=system))
        assembler.line_count = -1  # for the added first line, which the prefilter never skips
        records = [*assembler.process_block(f"\n{text}".encode()), assembler.close_record()]
        results.append([record for record in records if record and record.is_alerting])
    assert [record.line_number for record in results[0]] == [record.line_number for record in results[1]]
    return results[0]


@pytest.mark.parametrize("template", ACCESS_TEMPLATES.values(), ids=ACCESS_TEMPLATES)
def test_only_5xx_response_alerts(template):
    text = "\n".join(template.replace("@", status) for status in ("200", "404", "502", "200"))
    assert [record.line_number for record in parse_alerts(text)] == [3]


@pytest.mark.parametrize(("failure", "routine"), PROGRAM_EXCERPTS.values(), ids=PROGRAM_EXCERPTS)
def test_failure_gives_one_alert_and_routine_output_none(failure, routine):
    assert (len(parse_alerts(failure)), len(parse_alerts(routine))) == (1, 0)


@pytest.mark.parametrize("template", ["level=info method=GET {}=512", '{{"method":"GET","{}":512}}'])
def test_only_status_key_makes_line_server_error_candidate(template):
    block = "\n".join(template.format(key) for key in ("size", "status", "duration_ms", "statusCode"))
    assert list(find_server_error_candidates(block.encode())) == [1, 3]


def test_rust_panic_message_is_root_cause():
    (record,) = parse_alerts(PROGRAM_EXCERPTS["rust"][0])
    assert record.root_cause.cause == "missing key"


def test_nextcloud_levels_ascend():
    lines = (json.dumps({"reqId": "a", "level": level, "remoteAddr": ""}) for level in range(5))
    records = parse_alerts("\n".join(lines))
    assert [(record.line_number, record.level) for record in records] == [
        (4, LogLevel.ERROR),
        (5, LogLevel.CRITICAL),
    ]


@pytest.mark.parametrize("system", [True, False])
@pytest.mark.parametrize("line", SYSTEM_FAILURES)
def test_storage_failure_alerts(line, system):
    assert len(parse_alerts(f"{SYSLOG} {line}", system)) == 1


@pytest.mark.parametrize("line", ROUTINE_SYSTEM_LINES)
def test_routine_system_line_is_quiet(line):
    assert not parse_alerts(f"{SYSLOG} {line}", system=True)


def format_traceback(*functions):
    frames = (f'  File "app.py", line 9, in {function}\n    run()' for function in functions)
    return "\n".join(["Traceback (most recent call last):", *frames, "KeyError: 'sku'"])


@pytest.mark.parametrize("envelope", ["", "api-1  | ", f"{SYSLOG} app[8]: "])
@pytest.mark.parametrize(
    ("warning", "trace", "is_unrelated"),
    [
        ("cache is 90% full", format_traceback("<module>", "main"), True),
        ("cache is 90% full", format_traceback("handle"), True),
        ("fetch failed, retrying", format_traceback("<module>", "main"), True),
        ("fetch failed, retrying", format_traceback("_run_module_as_main"), True),
        ("fetch failed, retrying", "  File \"app.py\", line 9\n    run(\nKeyError: 'sku'", True),
        ("fetch failed, retrying", format_traceback("fetch"), False),
        ("skipping a plugin", format_traceback("load", "<module>"), False),
    ],
)
def test_traceback_after_warning_alerts_unless_it_belongs_to_it(warning, trace, is_unrelated, envelope):
    lines = f"{TIME} WARNING {warning}\n{trace}".splitlines()
    records = parse_alerts("\n".join(envelope + line for line in lines))
    expected = [(2, "KeyError: 'sku'")] if is_unrelated else []
    assert [(record.line_number, record.root_cause.cause) for record in records] == expected


@pytest.mark.parametrize(("level", "alert_count"), [("error", 1), ("info", 0)])
def test_json_record_split_by_docker_is_joined(level, alert_count):
    text = json.dumps({"body": "failed " * 10_000, "msg": "stalled", "level": level}) + "\n"
    fragments = (text[start : start + 16_384] for start in range(0, len(text), 16_384))
    lines = (json.dumps({"log": fragment, "stream": "stdout"}) for fragment in fragments)
    assert len(parse_alerts("\n".join(lines))) == alert_count
