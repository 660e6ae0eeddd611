"""Secret formats of widely used programs. Tokens are assembled at run time, so no scanner reports them."""

import base64
import html
import json
import random
import textwrap
import time
from urllib.parse import quote

import pytest

from prefect_pulse.models.common.masking import mask_data, mask_secrets, register_secret
from prefect_pulse.models.common.text import truncate_text
from prefect_pulse.models.logs.levels import LogLevel
from prefect_pulse.models.logs.lines import parse_line
from prefect_pulse.models.logs.records import LogRecord

SECRET = "Zq7hunterX2wVb9Lk4Tn"
HEX = "0a1b2c3d4e5f6789" * 2
KEY_LINES = textwrap.wrap(base64.b64encode(random.Random(1).randbytes(1190)).decode(), 64)

CONTEXTS = """\
GET /k?X-Amz-Signature=§ 403
GET /a?PHPSESSID=§ 500
GET /callback?code=§&state=1
[{"name":"DB_PASSWORD","value":"§"}]
{Name:DB_PASSWORD Value:§}
- name: DB_PASSWORD¶  value: §
password: |¶  first¶  §¶user: bob
Array ( [user] => bob [password] => § )
["password"]=>¶  string(20) "§"
user[email]=a&user[password]=§
[(b'authorization', b'Basic §')]
define('DB_PASSWORD', '§');
{"auths":{"r":{"auth":"§=="}}}
{"password": "two §"}
{"password": "two §
DB_PASSWORD_PROD=§
MEILI_KEY=§
REDISCLI_AUTH=§
smtp config pass: §
PresharedKey = §
Authorization: Splunk §
Ocp-Apim-Subscription-Key: §
postgres://bob:§@db/app
jdbc:oracle:thin:scott/§@db:1521/x
Server=db;Uid=sa;Pwd={a;b §};
Server=db;Password=two §;Encrypt=true
<wsse:Password Type="text">§</wsse:Password>
<password><![CDATA[§]]></password>
<add key="ClearTextPassword" value="§" />
<name>db.password</name><value>§</value>
Content-Disposition: form-data; name="password"¶¶§
CREATE USER a IDENTIFIED WITH caching_sha2_password BY '§'
machine example.org login bob password §
requirepass §
sqlplus scott/§@db
https://hooks.slack.com/services/T0/B0/§
https://hooks.slack.com/triggers/T0/1/§
https://hooks.slack.com/workflows/T0/A0/1/§
https://canary.discord.com/api/v10/webhooks/1/§
https://a.webhook.office.com/webhookb2/a/IncomingWebhook/§
https://maker.ifttt.com/trigger/down/with/key/§
https://§@github.com/a/b.git
https://kuma.example.org/api/push/§?status=up
rtmp://a.rtmp.youtube.com/live2/§
Authorization: SharedKey account:§
Authorization: Digest username="a", response="§"
db:¶  password: two words §
password := "§"
"integration_key":"§"
Incorrect API key provided: §
ALTER ROLE a PASSWORD E'§'
AUTH PLAIN §
echo bob:§ | sudo chpasswd
echo § | docker login --password-stdin
#0 /app/db.php(12): PDO->__construct('mysql:host=db', 'app', '§', Array)¶#1 {main}
#1 /app/db.php(12): mysqli_connect('db', 'app', 'it's) §', 'shop') #2 {main}
#2 [internal function]: ldap_bind(Object(Connection), 'cn=admin', '§')
#3 /app/user.php(7): password_verify('§
failed to verify token: § is expired
failed to log in with password: hunter for bob
failed to verify token: Bearer §
discord://1234/§""".splitlines()

COMMANDS = """\
mysqldump -u root -p§ shop
mariadb-dump -p§ shop
sshpass -p § ssh -p 22 nas
redis-cli -h cache -a § ping
curl -sS -u bob:§ example.org
wget --http-password § example.org
docker login -u bob -p § registry
az login -u bob -p §
mongodump -u bob -p §
mosquitto_pub -u bob -P § -t a
ipmitool -U admin -P § power status
sqlcmd -U sa -P §
ldapsearch -D cn=admin -w §
smbclient //nas/share -U bob%§
snmpwalk -v2c -c § router
cqlsh -u bob -p §
7z a -p§ backup.7z
unzip -P § backup.zip
openssl rsa -passin pass:§
keytool -list -storepass §
lftp -u bob,§ nas
etcdctl --user root:§ get a
rabbitmqctl add_user bob §
htpasswd -b users bob §
htpasswd -nb bob §
mc alias set local http://nas admin §
wpa_passphrase home §
xfreerdp /u:bob /p:§ /v:pc
twine upload -u bob -p § dist
redis-benchmark -a §
http -a bob:§ example.org
vault operator unseal §
nmcli dev wifi connect home password §
aws configure set aws_secret_access_key §
grafana cli admin reset-admin-password §
gpg --batch --passphrase § -d a.gpg""".splitlines()

ENCODERS = {
    "plain": str,
    "json": json.dumps,
    "nested-json": lambda text: json.dumps(json.dumps(text)),
    "php-json": lambda text: json.dumps(text).replace("/", "\\/"),
    "url": lambda text: quote(text, safe=""),
    "nested-url": lambda text: quote(quote(text, safe="")),
    "html": html.escape,
    "nginx": lambda text: text.replace('"', "\\x22"),
}


def assert_masked(text):
    masked = mask_secrets(text)
    assert "hunter" not in masked
    assert mask_secrets(masked) == masked


def build_key(label="RSA PRIVATE KEY"):
    return [f"-----BEGIN {label}-----", *KEY_LINES, f"-----END {label}-----"]


@pytest.mark.parametrize("template", CONTEXTS)
def test_secret_is_masked_in_every_encoding(template):
    for encode in ENCODERS.values():
        assert_masked(encode(template.replace("§", SECRET).replace("¶", "\n")))


@pytest.mark.parametrize("template", COMMANDS)
def test_secret_argument_is_masked_in_command_line_and_argument_list(template):
    command = template.replace("§", SECRET)
    for text in (command, repr(command.split()), json.dumps(command.split(), separators=(",", ":"))):
        for encode in ENCODERS.values():
            assert_masked(encode(text))
    arguments = mask_data({"argv": command.split()})["argv"]
    assert arguments == template.replace("§", "***").split()


@pytest.mark.parametrize(
    "prefix",
    f"SG.{'a' * 22}. ya29. GOCSPX- 1//0 hvs. glrt- glsa_ dop_v1_ dckr_pat_ tskey-auth- pypi-AgE whsec_ pnu_"
    " shpat_ sntryu_ sha256~ AGE-SECRET-KEY-1 ATATT3 dp.st. gsk_ sk_test_ $2b$12$".split(),
)
def test_token_is_masked_without_context(prefix):
    assert mask_secrets(f"rejected {prefix}{SECRET}{HEX} twice") == "rejected *** twice"


@pytest.mark.parametrize(
    "text",
    [
        "cannot write /etc/passwd: read-only file system",
        "refresh token: 401 Unauthorized",
        'Failed to load secret: secrets "db" not found',
        "failed to verify signature: crypto/rsa: verification error",
        'failed to get token: Post "https://idp.example/token": EOF',
        "error reading password: inappropriate ioctl for device",
        "invalid token: token is expired by 3h",
        "Invalid password: must be at least 8 characters",
        "Access denied for user 'root'@'localhost' (using password: YES)",
        "sudo: bob : TTY=pts/0 ; PWD=/home/bob ; USER=root ; COMMAND=/bin/ls",
        "#0 /app/db.php(3): Db->connect() #1 /app/index.php(9): require('/app/db.php')",
        "Failed to set cookie: headers already sent by index.php",
        "DB_PASSWORD_FILE=/run/secrets/db1 token_count=12345678 secret_name=tls-cert-2024",
        "CACHE_KEY=user1234567 PRIMARY_KEY=order_id2 second pass: finished",
        "--- PASS: TestParse2Files",
        "missing fields ['password', 'email'] and ('token', 'user_id')",
        "mkdir -p /srv; ssh -p 22 nas; docker run -p 80:80 nginx; mysql -p shop",
        "['mysql', '-p', 'shop']",
        "docker run -u bob -p 8080:80/tcp nginx; journalctl -u nginx -p warning",
        "Unexpected token ILLEGAL in secret tls-cert-2024",
        "GET /search?q=a%20b%26c&page=2 C:\\new\\table 100% &amp; more",
        f"digest {HEX}{HEX}",
        "basic authentication failed for pul-request-validation-service",
        "\n".join(build_key("CERTIFICATE")),
        json.dumps("\n".join(build_key("CERTIFICATE"))),
    ],
    ids=lambda text: text[:30],
)
def test_text_without_secret_is_unchanged(text):
    assert mask_secrets(text) == text


def test_encoded_text_around_secret_is_preserved():
    assert mask_secrets(f"/?to=a%3A%2F%2Fbob%3A{SECRET}%40db%2Fx") == "/?to=a%3A%2F%2Fbob%3A***%40db%2Fx"


def test_registered_secret_is_masked_when_encoded():
    register_secret('a/b "hunter" c')
    for encode in ENCODERS.values():
        assert_masked(encode('sent a/b "hunter" c'))


def test_mask_data_masks_ambiguous_names_and_name_value_pairs():
    data = {"MEILI_KEY": SECRET, "SORT_KEY": "name", "env": [{"name": "DB_PASSWORD", "value": "x"}]}
    expected = {"MEILI_KEY": "***", "SORT_KEY": "name", "env": [{"name": "DB_PASSWORD", "value": "***"}]}
    assert mask_data(data) == expected


@pytest.mark.parametrize("label", ["RSA PRIVATE KEY", "PGP PRIVATE KEY BLOCK"])
@pytest.mark.parametrize("lines", [slice(None), slice(9), slice(9, None), slice(-2, None), slice(5, 6)])
def test_partial_private_key_is_masked(label, lines):
    for encode in (str, json.dumps):
        masked = mask_secrets(encode("\n".join(["error", *build_key(label)[lines]])))
        assert not any(line[-12:] in masked for line in KEY_LINES)


@pytest.mark.parametrize("preceding_count", [0, 7, 12])
def test_private_key_in_long_log_record_is_masked(preceding_count):
    record = LogRecord(parse_line("ERROR invalid config"), 1, 0, LogLevel.ERROR, True)
    for line in [*["  setting"] * preceding_count, *build_key()]:
        record.add_line(line)
    assert not any(line[-12:] in record.format_quote() for line in KEY_LINES)


def test_truncate_text_never_exposes_partial_secret():
    text = f"connect postgres://bob:{SECRET}@db failed"
    assert not any("Zq" in truncate_text(text, limit) for limit in range(1, len(text)))
    # Masking shortens the first value, which moves the end of the masked window into the result.
    for length in range(4130, 4200):
        assert "Zq" not in truncate_text(f"token={'a' * length} {text} {'b' * 100}", 100)


@pytest.mark.parametrize(
    "unit",
    [
        *("a", " ", "\n", "%25", "\\", "A1b", "password", 'password="a', "token_a", "token=, ", "token: |\n"),
        *(
            "://a:",
            "mysql ",
            "<token ",
            "name=token value",
            "('token', '",
            "sk-",
            "eyJ",
            "hvs.",
            "basic A1BCD",
        ),
        *(
            "-----BEGIN A-----",
            "a\n-----END",
            "--token ",
            "cookie: a b ",
            "pass: a",
            "echo passwd ",
            "-u a -p ",
            "a.php(1): connect('",
            "cannot get token: ",
        ),
    ],
)
def test_masking_time_is_linear(unit):
    def measure_cpu_time(size):
        text = unit * (size // len(unit))
        start = time.thread_time()
        mask_secrets(text)
        return time.thread_time() - start

    # The ratio is 16 for linear work, and 256 for quadratic work. A garbage collection can spoil one attempt.
    assert any(measure_cpu_time(256_000) < 64 * measure_cpu_time(16_000) for _ in range(3))
