import re
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.expressions import TimedPattern
from prefect_pulse.models.logs.assembler import LogRules, RecordAssembler
from prefect_pulse.models.logs.levels import LogLevel
from prefect_pulse.models.logs.lines import parse_line
from prefect_pulse.models.logs.normalization import normalize_record
from prefect_pulse.models.logs.records import parse_line_time

QUIET = r"""
errors: No known data errors
Error summary:    no errors found
Errors:                 0
Failed requests:        0
Number of failed transactions: 0 (0.000%)
RX errors 0  dropped 0  overruns 0  frame 0
Kernel command line: root=/dev/sda1 ro panic=10 quiet
Jan  4 10:00:00 nas systemd[1]: Finished grub-initrd-fallback.service - GRUB failed boot detection.
2027-01-04 10:00:00 INFO sync done, 0 errors, 0 failed
api-1  | {"level":"info","msg":"retry ok","error":null}
203.0.113.9 - - [04/Jan/2027:10:00:06 +0000] "GET /error.png HTTP/1.1" 200 512
203.0.113.9 - error [04/Jan/2027:10:00:06 +0000] "GET /a HTTP/1.1" 404 502 "-" "Failed (X11; E; FATAL)"
Jan  4 10:00:01 nas backup[8]: finished with 0 errors, failed=0, error: null, see /var/log/error.log
Jan  4 10:00:01 nas app[8]: 2027-01-04 10:00:01 INFO retry failed, will try again
2027-01-04 10:00:00,123 - uvicorn.error - INFO - Started
2027-01-04 10:00:00.123 [error handler on 62270] INFO  c.e.Job - failed jobs requeued
2027-01-04 10:00:00, Info                  CBS    Failed to read a key
2027-01-04T10:00:00.000000000Z stdout F served a request
2027-01-04T10:00:00.000000000Z stderr F I0104 10:00:05.000000 7 sync.go:88] failed over
{"log":"INFO nothing failed\n","stream":"stderr","time":"2027-01-04T10:00:00Z"}
{"@t":"2027-01-04T10:00:00Z","@mt":"Retried {Count} failed jobs"}
{"level":30,"msg":"failed"}
{"levelno":20,"msg":"failed"}
{"PRIORITY":"6","MESSAGE":"probe failed, as expected"}
{"PRIORITY":"3","MESSAGE":"2027-01-04 10:00:00 INFO all of stderr is priority 3"}
{"status":200,"request":"GET /error"}
01-04 10:00:00.811  1702  2395 D WindowManager: failed to animate
I/ActivityManager( 585): failed
01-04 10:00:00.811  1702  2395 I chatty: failed
2027-01-04 10:00:00.123 UTC [812] LOG:  could not receive data from client
2027-01-04T10:00:00.1Z 0 [Note] [MY-010914] [Server] Aborted connection 4
[10:00:00 INF] Request failed politely
INFO[0000] failed is only a word
info: Microsoft.Hosting.Lifetime[0] failed
time="2027-01-04T10:00:00Z" msg="failed with level=error" level=info
<14>1 2027-01-04T10:00:00Z host app 1 - - failed softly
2027-01-04 10:00:00|web|I|failed
1799056803,web,info,failed
2027-01-04 10:00:00 nas web info retry failed
2027-01-04 10:00:00 nas web D retry failed
node7 1799056803 RAS KERNEL INFO parity error corrected
812:M 04 Jan 2027 10:00:00.123 * Background saving terminated with success
Jan  4 10:00:01 nas dhclient[1]: option timeout=30 on drive E: set
"""
WARNINGS = r"""
ts=2027-01-04T10:00:04Z level=warn msg="slow" error="timeout"
2027-01-04 10:00:00,071 - WARN  [SendWorker:1:QuorumCnxManager$SendWorker@679] - Send failed
[04-Jan-2027 10:00:00 UTC] PHP Warning:  fopen(): Failed to open stream
{"level":40,"msg":"failed"}
{"levelname":"WARNING","message":"failed"}
{"t":{"$date":"2027-01-04T10:00:00Z"},"s":"W","msg":"failed"}
W0104 10:00:05.000000 7 sync.go:88] failed
2027-01-04T10:00:00Z W! failed
app.py:3: DeprecationWarning: old
"""
ERRORS = r"""
Failed requests:        10
request failed status: 0
errors: 2 data errors, use '-v' for a list
Jan  4 10:00:01 nas smartd[812]: Device /dev/sda failed self-test
2027/01/04 10:00:02 [error] 31#31: *9 connect() to upstream timed out
{"level":50,"time":1799056803000,"msg":"queue stalled"}
{"level":"error","time":1799056803000,"msg":"queue stalled"}
{"severity":"ERROR","message":"queue stalled"}
{"PRIORITY":"3","MESSAGE":"queue stalled"}
{"PRIORITY":"6","_TRANSPORT":"stdout","MESSAGE":"upload failed"}
{"Level":"Error","RenderedMessage":"queue stalled"}
{"log":{"level":"error"},"message":"queue stalled"}
{"level":400,"message":"queue stalled"}
{"msg":"queue stalled","error":"no worker"}
{"status":502,"request":"GET /"}
{"log":"E0104 10:00:05.000000 7 sync.go:88] lease lost\n","stream":"stderr"}
E0104 10:00:05.000000 7 sync.go:88] lease lost
203.0.113.9 - - [04/Jan/2027:10:00:06 +0000] "GET /error.png HTTP/1.1" 502 512
Jan  4 10:00:01 nas sshd[1]: error: kex_exchange_identification: closed
Jan  4 10:00:01 nas app[1]: failed to get info about the INFO file
Jan  4 10:00:01 nas app[1]: user info lookup failed
Jan  4 10:00:01 nas kernel: I/O error, dev sda, sector 5
Jan  4 10:00:01 router daemon.err dnsmasq[1]: no servers
2027-01-04T10:00:00Z backup failed: disk full
2027-01-04 10:00:00 I could not reach the printer
2027-01-04 10:00:00 drive D failed
2027-01-04 10:00:00 sync done, 10 errors
2027-01-04 10:00:00 SYSTEM backup failed
[Mon Jan 04 10:00:00.1 2027] [core:error] [pid 1] AH00124: too many redirects
[2027-01-04 10:00:00] production.ERROR: queue stalled
[2027-01-04 10:00:00,000: ERROR/MainProcess] queue stalled
2027-01-04 10:00:00.123 UTC [812] app@db ERROR:  relation "x" does not exist
2027-01-04T10:00:00.000Z	error	queue/run.go:12	queue stalled
2027-01-04 10:00:00.123 | ERROR    | app:run:12 - queue stalled
2027-01-04 10:00:00;web;E;queue stalled
web api E 1799056803 queue stalled
"2027-01-04 10:00:00","web","Error","queue stalled"
01-04 10:00:00.811  1702  2395 E Queue: stalled
E/Queue( 585): stalled
E, [2027-01-04T10:00:00.1 #1] ERROR -- : queue stalled
[10:00:00 ERR] queue stalled
ERRO[0000] queue stalled
ERROR:root:queue stalled
fail: App.Queue[0]
<11>1 2027-01-04T10:00:00Z host app 1 - [a@1 b="c"] queue stalled
<11>Jan  4 10:00:01 nas app[1]: queue stalled
api-1  | level=error msg="queue stalled"
TypeError: x is undefined
job timed out
2027-01-04 10:00:00 user info lookup failed
2027-01-04 10:00:00.123 UTC [812] FATAL:  password authentication failed
killed: out of memory
write: no space left on device
bus trap (core dumped)
Segmentation fault
couldn't open the queue
can't open the queue
java invoked oom-killer: gfp_mask=0x1
open: Read-only file system
ts=1 msg=served status=503
ts=1 level=3 msg=stalled
"""
CRITICAL = r"""
2027-01-04 10:00:00 FATAL queue stalled
{"level":60,"msg":"queue stalled"}
2027/01/04 10:00:02 [emerg] 31#31: queue stalled
panic: queue stalled
"""
LINES = [
    (line, level)
    for level, text in zip(LogLevel, (QUIET, WARNINGS, ERRORS, CRITICAL), strict=True)
    for line in text.strip().splitlines()
]


def parse_records(text, **rules):
    assembler = RecordAssembler(LogRules(**rules))
    records = list(assembler.process_block(text if isinstance(text, bytes) else text.strip("\n").encode()))
    return [*records, *filter(None, [assembler.close_record()])]


def compute_templates(*lines):
    return {normalize_record(record) for line in lines for record in parse_records(line)}


@pytest.mark.parametrize(("line", "level"), LINES)
def test_line_level_is_detected(line, level):
    for text in (line, f"started\n{line}"):  # the prefilter applies from the second line
        assert [record.level for record in parse_records(text)] == [level] * bool(level)


@pytest.mark.parametrize(
    "timestamp",
    [
        *(
            "2027-01-04 10:00:05,123",
            "2027-01-04T11:00:05.1+01:00",
            "2027/01/04 10:00:05",
            "27/01/04 10:00:05",
        ),
        *("Jan  4 10:00:05 host", "[Mon Jan 04 10:00:05 2027]", "::1 - - [04/Jan/2027:05:00:05 -0500]"),
        *("1799056805", "web 7 1799056805123", "1799056805.25", "270104 100005 148", "20270104-10:0:5:606|"),
        *(
            "01-04 10:00:05.811",
            "[01.04 10:00:05]",
            "E0104 10:00:05.000000",
            "[10:00:05 ERR]",
            "20270104100005",
        ),
        *(
            "1:M 04 Jan 2027 10:00:05.123",
            "Jan 04, 2027 10:00:05 AM",
            "04.01.2027 10:00:05",
            "1/4/2027 10:00:05 AM",
        ),
        *("api.log.2026-05-16_13:53:08 2027-01-04 10:00:05.008", '{"level":30,"time":1799056805000}'),
        *(
            "ts=2027-01-04T10:00:05Z level=info",
            '{"MESSAGE":"at 09:00:00","__REALTIME_TIMESTAMP":"1799056805000000"}',
        ),
    ],
)
def test_timestamp_is_parsed_in_common_formats(timestamp, now):
    assert parse_line_time(f"{timestamp} msg".encode(), now, UTC) == now.replace(second=5)


def test_timestamp_without_year_rolls_over_to_next_year():
    december = datetime(2026, 12, 31, tzinfo=UTC)
    assert parse_line_time(b"Jan  1 00:00:01 nas x: y", december, UTC).year == 2027


TRACES = {
    "KeyError: 'sku'": """
Traceback (most recent call last):
  File "/app/db.py", line 3, in load
    raise Error(level)
OSError: gone

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "/app/cart.py", line 12, in total
    ERROR = prices[sku]
            ~~~~~~^^^^^
KeyError: 'sku'""",
    "java.net.ConnectException: Connection refused": """
java.lang.IllegalStateException: no pool
\tat com.shop.Pool.get(Pool.java:41)
Caused by: java.net.ConnectException: Connection refused
"""
    + "\tat java.base/sun.nio.ch.Net.connect(Net.java:579)\n" * 300
    + "\t... 12 more",
    "panic: runtime error: index out of range": """
panic: runtime error: index out of range

goroutine 1 [running]:
main.(*Cart).Total(0xc000012345, {0x1, 0x2})
\t/app/cart.go:12 +0x1d
created by net/http.(*Server).Serve in goroutine 1
\t/usr/local/go/src/net/http/server.go:3285 +0x4b4
exit status 2""",
    "PDOException: gone away": """
PDOException: gone away
Stack trace:
#0 /app/Db.php(12): PDO->query('SELECT error')
#1 {main}
  thrown in /app/Db.php on line 12""",
    "TypeError: x is undefined": """
TypeError: x is undefined
    at total (/app/cart.js:12:3)
    at async handle (/app/error.js:1:1)""",
}


@pytest.mark.parametrize(
    "envelope", ["", "api-1  | ", "2027-01-04T10:00:00.1Z stderr F ", "Jan  4 10:00:01 nas app[1]: "]
)
@pytest.mark.parametrize(("cause", "trace"), TRACES.items(), ids=TRACES)
def test_error_and_trace_form_one_record_with_root_cause(cause, trace, envelope):
    lines = f"2027-01-04 10:00:00 ERROR checkout stopped{trace}\n2027-01-04 10:00:01 INFO next".splitlines()
    (record,) = parse_records("\n".join(envelope + line for line in lines))
    assert record.root_cause.cause == cause
    assert cause in record.format_quote()
    assert "INFO next" not in record.format_quote()
    assert len(record.format_quote()) <= 2000


def test_different_root_causes_give_different_templates():
    assert len(
        compute_templates(*(f"10:00:00 ERROR checkout stopped{trace}" for trace in TRACES.values()))
    ) == len(TRACES)


def test_trace_with_header_on_each_line_is_one_record():
    lines = ["[-] Spawn stopped", "Traceback (most recent call last):", '  File "a.py", line 1, in spawn']
    lines += ["    run()", "nova.NoHost: none left"]
    (record,) = parse_records(
        "\n".join(f"2027-01-04 10:00:00.008 25746 ERROR nova.compute {line}" for line in lines)
    )
    assert record.root_cause.cause == "nova.NoHost: none left"


def test_postgresql_details_join_their_error():
    head = "2027-01-04 10:00:00.123 UTC [812]"
    (record,) = parse_records(
        f"{head} ERROR:  deadlock detected\n{head} STATEMENT:  UPDATE jobs SET failed = 1"
    )
    assert "UPDATE jobs" in record.format_quote()


def test_crash_after_quiet_line_is_record_but_info_exception_is_not():
    python, java, go, _, node = (f"10:00:00 INFO retrying{trace}" for trace in TRACES.values())
    assert [len(parse_records(text)) for text in (python, java, go, node)] == [1, 0, 1, 1]


def test_root_cause_is_extracted_from_json_trace():
    trace = r"Traceback (most recent call last):\n  File \"a.py\", line 1, in f\nKeyError: 1"
    (record,) = parse_records(f'{{"level":"error","msg":"stopped","exc_info":"{trace}"}}')
    assert record.root_cause.cause == "KeyError: 1"


def test_color_codes_line_endings_and_invalid_bytes_are_ignored():
    clean = b"2027-01-04 10:00:00 ERROR queue stalled"
    variants = [b"\xef\xbb\xbf" + clean, clean + b"\r\n", clean.replace(b"ERROR", b"\x1b[1;31mERROR\x1b[0m")]
    assert [record.format_quote() for line in variants for record in parse_records(line)] == [
        clean.decode()
    ] * 3
    assert compute_templates(clean + b" \xff\xfe") == compute_templates(clean)


def test_error_after_progress_bar_has_correct_line_number_and_offset():
    records = parse_records(
        "INFO copying 1%\rINFO copying 2%\rERROR disk full\r\r\nINFO waiting\nERROR gave up"
    )
    assert [(record.line_number, record.offset, record.format_quote()) for record in records] == [
        (1, 32, "ERROR disk full"),
        (3, 63, "ERROR gave up"),
    ]


def test_match_adds_errors_and_ignore_overrides_it():
    text = "INFO slow query\nWARN pool low\nslow query again\nERROR favicon missing\nINFO slow query favicon"
    records = parse_records(text, match=[TimedPattern("slow query")], ignore=[TimedPattern("favicon")])
    assert [(record.line_number, record.is_alerting) for record in records] == [
        (1, True),
        (2, False),
        (3, True),
    ]


@pytest.mark.parametrize(
    ("template", "values"),
    [
        (
            "order {} is stuck",
            ["17", "0x1f", "a3f9c2", "deadbeef", "ord_8Hk2", "xKqZpRtWmB", "6f1c-4b2a-aaaa-bcde"],
        ),
        (
            "no route to {}: refused",
            ["10.0.0.1:80", "db.example.com", "[fe80::a:b]:443", "https://a.io/x?y=z"],
        ),
        ("can't open {} for writing", ["/srv/a.txt", "./b", r"C:\Users\c", "'notes'", "report.pdf", "a/b/c"]),
        ("Failed password for {} from 10.0.0.1 port 22", ["root", "alice", "www-data"]),
        ("Failed password for invalid user {} from 10.0.0.1", ["admin", "oracle", "test1"]),
        ("login failed for {}", ["alice", "bob@example.com"]),
        ("user {} not found", ["alice", "bob"]),
        ("upload stopped user={} after 3 ms", ["alice", '"Bob Smith"', ""]),
        ("lease ended at {} 10:00:00", ["Mon Jan 4", "Sat Jul 23"]),
    ],
)
def test_variable_values_share_one_template(template, values):
    assert (
        len(compute_templates(*(f"2027-01-04 10:00:00 ERROR {template.format(value)}" for value in values)))
        == 1
    )


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("ERROR open /a/b: {}", ["Permission denied", "No such file or directory", "Input/output error"]),
        ("10:00:00 ERROR 订单123{}", ["支付失败", "发货失败"]),
        ("Jan  4 10:00:01 nas app[1]: {} error 22", ["tls_write", "dns_lookup"]),
        ('10:00:00\terror\tsync stopped\t{{"error": "{}"}}', ["timeout", "EOF"]),
        ('{{"level":"error","msg":"job failed","logger":"{}"}}', ["billing", "mail"]),
        ("ERROR user {} failed", ["lookup", "creation"]),
        ("ERROR health check failed for {}", ["redis", "postgres"]),
        ("ERROR upstream answered with status {}", ["401", "503"]),
        ("ERROR job stopped: {}", ["java.io.IOException", "java.lang.OutOfMemoryError"]),
        ('level=error msg="sync stopped" error="{}"', ["timeout", "disk full"]),
        ('{{"level":"error","msg":"sync stopped","err":{{"message":"{}"}}}}', ["timeout", "disk full"]),
        ("Jan  4 10:00:01 nas {}[1]: write failed", ["smbd", "nfsd"]),
        (
            "Jan  4 10:00:01 nas systemd[1]: {}.service: Failed with result 'exit-code'.",
            ["web1", "web2", "db"],
        ),
        ('::1 - - [04/Jan/2027:10:00:06 +0000] "GET / HTTP/1.1" {} 5', ["500", "502"]),
    ],
)
def test_distinct_errors_have_distinct_templates(template, values):
    assert len(compute_templates(*map(template.format, values))) == len(values)


def test_template_does_not_depend_on_earlier_line_with_longer_number():
    assert compute_templates("ERROR queue123.service stopped") == {"*.service stopped"}
    assert compute_templates("ERROR queue1.service stopped") == {"queue1.service stopped"}
    compute_templates("ERROR no route to fe80::ab:63693:cd")
    assert compute_templates("ERROR no route to fe80::ab:636:cd") == {"no route to"}


def test_secrets_are_masked_in_quote_and_template():
    (record,) = parse_records(
        "ERROR refused password: huntertwo with Bearer abcDEFghi.jkl at postgres://app:swordfish@db"
    )
    assert not re.search("huntertwo|abcDEF|swordfish", record.format_quote() + normalize_record(record))


@pytest.mark.parametrize(
    "fragment",
    [
        *("a", "a.", "A", "a=", 'a="', "[", " ", "1 ", "/", "error ", "a(", "at a", '{"a":', "0:"),
        *(" 500 GET/", "GET /", " 500 method=GET ", "HTTP//1 500 1 ", "| 500 |GET", "a.rb:1:in '", "Ж "),
    ],
)
@pytest.mark.parametrize("head", ["", "ERROR ", "ERROR x\n"])
def test_long_repetitive_line_is_parsed_in_bounded_time(head, fragment, now):
    started = time.process_time()
    for record in parse_records(head + fragment * 100_000 + " failed"):
        normalize_record(record), record.format_quote(), record.get_time(now)
    assert time.process_time() - started < 2


def edit_line(line, index, text, digits):
    index %= len(line) + 1
    return (line[:index] + text + line[index + 1 :]).translate(str.maketrans("0123", digits))


@given(
    st.sampled_from([line for line, _ in LINES]),
    st.lists(
        st.tuples(
            st.integers(0, 90),
            st.sampled_from([*' =./:"x5', "", " failed ", " ERROR "]),
            st.sampled_from(["0123", "5035"]),
        ),
        max_size=30,
    ),
)
def test_prefilter_never_changes_result(line, edits):
    lines = [line, *(edit_line(line, *edit) for edit in edits)]
    text = "\n".join(lines)
    # With a pattern to match, every line is parsed.
    fully_parsed = parse_records(text, match=[TimedPattern("(?!)")])
    assert [(record.line_number, record.level) for record in parse_records(text)] == [
        (record.line_number, record.level) for record in fully_parsed
    ]


@given(st.one_of(st.binary(), st.text('{}[]":=,| \t\n<>0159EIFlevelmsgerror').map(str.encode)))
def test_arbitrary_bytes_give_quotable_records(data):
    assert parse_line(data.decode(errors="replace")).level in LogLevel
    for record in parse_records(b"ERROR " + data):
        assert normalize_record(record)
        assert len(record.format_quote()) <= 2000
        record.get_time(datetime(2027, 1, 4, tzinfo=UTC))
