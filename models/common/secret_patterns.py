"""The patterns that recognize secrets by their name, context or format.

Every pattern must run in linear time: an unbounded repetition is either consumed by the match, or ends at a
delimiter that the pattern's own prefix contains.
"""

import re
from dataclasses import dataclass
from functools import cached_property

ARGUMENT_SEPARATOR = "\x1f"
"""Joins the items of an argument list, so that an option and its value are matched together."""


@dataclass(frozen=True)
class SecretPattern:
    keywords: tuple[str, ...]
    """The pattern is compiled and run only for text that contains one of these, ignoring case."""
    source: str
    """A regular expression. The part of a match after the group `keep` is the secret."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.source, re.IGNORECASE)


def _define_pattern(keywords: str, prefix: str, secret: str) -> SecretPattern:
    return SecretPattern(tuple(keywords.lower().split()) or ("",), f"(?P<keep>{prefix})(?:{secret})")


# Any value under one of these names is a secret.
SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|code)|(?<![a-z])(?:pass|pw)(?=[\"'=]|$)|[_.-]pass|pwd(?!=/)|secret|token"
    r"|(?:require|root|bind|store|key)(?:pass|pw)|masterauth|(?<![a-z])psk|(?:cli|ts)_auth|credentials?"
    r"|authorization|signature|sess(?:ion)?[_-]?id|(?:api|access|private|secret|signing|auth|license|encryption"
    r"|app|application|account|master|subscription|preshared|unseal|functions)[ _-]?key|client-key-data)"
    r"(?:[_-]?(?:base|confirmation|hash))?"
)
_NON_SECRET_SUFFIX = (
    r"(?:file|path|dir|name|id|uuid|arn|ref|type|ur[il]|endpoint|host|user(?:name)?|count|len(?:gth)?|limit|size"
    r"|ttl|at|time(?:out)?|expir\w{1,6}|lifetime|policy|version|alg\w{0,6}|method|encoder|error|status|header)"
)
_NON_SECRET_KEY_PREFIX = (
    "(?<!PUBLIC)(?<!PUB)(?<!CACHE)(?<!PRIMARY)(?<!FOREIGN)(?<!PARTITION)(?<!SORT)(?<!OBJECT)(?<!S3)"
    "(?<!IDEMPOTENCY)"
)
# A value under one of these names is a secret only if it matches `OPAQUE_VALUE`.
AMBIGUOUS_NAME = (
    r"(?:(?:passw(?:or)?d|secret|token|api_?key)(?:\d{1,2}|s(?=[\"'=])|"
    rf"(?:[_-](?!{_NON_SECRET_SUFFIX}(?![a-z]))[a-z\d]{{1,20}}+){{1,3}})"
    rf"|(?-i:{_NON_SECRET_KEY_PREFIX}_KEY|_SALT|_PAT|_PW|(?<![\w-])pass)"
    r"|(?:hmac|jwt|integration|ingest|stream)_?key|secret_?string|client_assertion|samlresponse"
    r"|(?<![a-z])(?:auth|jwt|[a-z]{0,20}_session|connect\.sid)(?=[\"'=]|$))"
)
# Letters with a digit or a symbol, or in mixed case, that are not a path or a URL.
OPAQUE_VALUE = (
    r"""(?=[bru]?["']?+(?![/~$.]|\w{1,10}://)(?=[^\s"']{8})(?=[^\s"']{0,40}?[a-z])"""
    r"""[^\s"',;&]{0,40}?(?:[\d!@#^+]|(?-i:[a-z][A-Z]{2})))"""
)
# A word with a digit and both cases, which is distinctive enough to follow a name without an assignment.
_RANDOM_VALUE = r"""(?-i:(?=["']?+(?=[^\s"'/]{8})(?=\S{0,40}?\d)(?=\S{0,40}?[a-z])(?=\S{0,40}?[A-Z])))"""
_NAME_KEYWORDS = "pass pw secret token auth psk credential signature sess key"
_AMBIGUOUS_KEYWORDS = f"{_NAME_KEYWORDS} _salt _pat jwt .sid assertion saml"

_QUOTED = r"""[bru]?(?:\\"[^"\n]*?\\"|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\[[^\]\n]{0,500}\]"""
_TRUNCATED_QUOTED = r"""["']\w[^"'\n]*+\Z"""
_YAML_BLOCK = r"[|>][+-]?\r?\n(?P<indent>[ \t]++)[^\n]*+(?:\n(?P=indent)[^\n]*+)*+"
_BARE = r"""["']?(?:[^\s"'&]|&(?![\w.-]{1,50}=))*[^\s"'&,;)}\]]"""
_VALUE = rf"""(?!\*\*\*)(?:{_QUOTED}|{_TRUNCATED_QUOTED}|{_YAML_BLOCK}|{_BARE})"""
_SCHEME = (
    r"(?:(?:bearer|basic|token|digest|apikey|bot|negotiate|ntlm|oauth|splunk|ssws|geniekey|key)[ \t]+)?+"
)
_ASSIGNMENT = (
    r"""(?:\\?["'])?(?:\](?= ?=))?[ \t]*+(?>=>|:=|[=:])[ \t]*+"""
    r"(?:\s{0,20}string\(\d{1,5}\) )?+"  # PHP's var_dump
)
# In "failed to refresh token: connection refused", the text after the colon is an error, not a secret.
_PROSE = (
    r"(?<=:[ ])(?:no|not|none|null|invalid|expired|missing|empty|required|failed|failure|unable|cannot|can't"
    r"|could|error|connection|permission|access|denied|unauthorized|forbidden|timeout|timed|context|dial|bad"
    r"|unknown|unexpected|operation|request|authentication|incorrect|wrong|[45]\d\d(?= [a-z])"
    r"|read-only|is a directory|device or resource|input/output|too many|eof|must (?:be|not|have|contain)"
    r"|token (?:is|has|was|contains|expired)|(?<=using password: )yes"
    # Pulse's own validation errors for a key such as `brain.api_key`.
    r"|the environment variable|this should|this key is)(?![\w-])"
)
# The same holds for any plain word or package name that starts the cause in "failed to load secret: CAUSE".
_FAILED_ACTION = (
    r"\b(?:(?:failed|unable) to|cannot|can't|could not|couldn't|error(?= [a-z]{1,20}ing )|unexpected) "
    rf"(?:(?!with |using )[a-z]{{1,20}} ){{0,4}}?{SECRET_NAME}: (?!(?:bearer|basic|token) )"
    r"""(?-i:[A-Za-z][a-z]{1,19}(?= [a-z"(])|[a-z]{2,12}(?:/[a-z]{2,12})?\d?(?=: ))"""
)
# A frame of a PHP stack trace, up to its first string argument, if the function may receive a password.
_PHP_CREDENTIAL_CALL = (
    r"(?:\.php\(\d{1,6}\)|\[internal function\]): "
    r"(?=[\w\\:>-]{0,200}?(?:__construct|connect|log_?[io]n|sign_?[io]n|auth|bind|pass|cred|crypt|hash|token))"
    r"[\w\\:>-]{1,250}+\((?:[\w\\.()-]{1,200}+, ){0,8}+"
)
# Separates the arguments of a shell command or a printed list.
_SEPARATOR = rf"""(?:["'],\s{{0,20}}+|["']?[ \t{ARGUMENT_SEPARATOR}]++)"""
_ARGUMENT_START = r"""(?<![^\s"'\[])"""
_ARGUMENT = r"""[^\s,]{1,200}+(?:, ?+|\s)"""
_OPTIONS = rf"""(?:(?=["']?-){_ARGUMENT}){{0,5}}+"""

_BASE64 = "[A-Za-z0-9+/]"
_PRIVATE_KEY_LABEL = r"[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?"
# A full line of a PEM or OpenSSH key. The letter counts exclude paths and hexadecimal digests.
_KEY_LINE = (
    rf"(?-i:(?={_BASE64}{{64}}(?:{_BASE64}{{6}})?(?![^\s\"'])"
    rf")(?=(?:[a-z0-9+/]*+[A-Z]){{12}})(?=(?:[A-Z0-9+/]*+[a-z]){{3}}){_BASE64}++)"
)
_PRIVATE_KEY_PATTERNS = (
    _define_pattern(
        "----",
        "",
        rf"----[- ]BEGIN {_PRIVATE_KEY_LABEL}[- ]----[\s\S]*?(?:----[- ]END [A-Z0-9 ]{{1,60}}[- ]----|\Z)",
    ),
    # The last lines of a key whose BEGIN line was cut off.
    _define_pattern(
        "-----end",
        r"(?m:^)[ \t]*+",
        rf"(?:[A-Za-z0-9+/=]{{1,76}}+\r?\n[ \t]*+){{1,3}}-----END {_PRIVATE_KEY_LABEL}-----",
    ),
    # Key lines without either marker. The body of a certificate or another public block is kept.
    _define_pattern(
        "",
        r"(?P<public>-----BEGIN [A-Z0-9 ]{1,40}-----[\sA-Za-z0-9+/=\\]*+)?+",
        rf"(?(public)|(?:\A{_BASE64}{{1,63}}+\r?\n|(?<![^\s\"'])){_KEY_LINE}(?:\s++{_KEY_LINE})*+"
        rf"(?:\r?\n[ \t]*+{_BASE64}{{1,70}}+=*+(?=\r?\n|\Z))?)",
    ),
)

# The options whose value is a secret: keywords, the program, and the option with what precedes its value.
_USER_OPTION = rf"""(?:{_SEPARATOR}|=)?+["']?[^\s:%"']{{0,100}}+"""
_PROGRAM_OPTIONS = (
    ("mysql mariadb", r"(?:mysql|mariadb)[\w-]{0,12}", "-p"),
    ("curl", "curl", rf"(?:-[a-zA-Z]{{0,4}}[uU]|--(?:proxy-)?user){_USER_OPTION}:"),
    ("redis- valkey-", "(?:redis|valkey)-(?:cli|benchmark)", rf"-a{_SEPARATOR}"),
    ("mongo", "mongo(?:sh|dump|restore|export|import|stat)?", rf"-p{_SEPARATOR}?+"),
    (
        "login",
        rf"(?:docker|podman|buildah|skopeo|registry|oc|az|cf){_SEPARATOR}[\"']?login",
        rf"-p{_SEPARATOR}",
    ),
    ("mosquitto_ ipmitool sqlcmd bcp", "(?:mosquitto_[ps]ub|ipmitool|sqlcmd|bcp)", rf"-P{_SEPARATOR}?+"),
    ("ldap", "ldap(?:search|add|modify|delete|whoami|passwd)", rf"-w{_SEPARATOR}"),
    ("smbc rpcclient", "(?:smbclient|smbcacls|rpcclient)", rf"(?:-U|--user){_USER_OPTION}%"),
    ("snmp", "snmp(?:bulk)?(?:get|walk|set)", rf"-[cA]{_SEPARATOR}"),
    ("snmp", "snmp(?:bulk)?(?:get|walk|set)", rf"-X{_SEPARATOR}"),
    ("cqlsh rabbitmqadmin", "(?:cqlsh|rabbitmqadmin)", rf"-p{_SEPARATOR}"),
    ("7z rar", r"\b(?:7z[arz]?|(?:un)?rar)(?<!\.7z)(?<!\.rar)", "-h?p"),
    ("zip", r"(?<![\w.])(?:un)?zip", rf"-P{_SEPARATOR}"),
    ("openssl", "openssl", rf"(?:-[kK]{_SEPARATOR}|pass:)"),
    ("lftp", "lftp", rf"""-u{_SEPARATOR}["']?[^\s,]{{1,100}}+,"""),
    ("etcdctl", "etcdctl", rf"--user{_USER_OPTION}:"),
    ("xfreerdp", r"xfreerdp\d?", "/p:"),
    ("htpasswd", "htpasswd", rf"(?=-[a-zA-Z]{{0,4}}(?:nb|bn)){_OPTIONS}{_ARGUMENT}"),
    ("htpasswd", "htpasswd", rf"(?=-[a-mo-zA-Z]{{0,4}}b(?!n)){_OPTIONS}(?:{_ARGUMENT}){{2}}"),
)
# The subcommands that take a secret as a positional argument, with the number of arguments before it.
_SUBCOMMAND_ARGUMENTS = (
    ("rabbitmqctl add_user", 1),
    ("rabbitmqctl change_password", 1),
    ("mc alias set", 3),
    ("wpa_passphrase", 1),
)

# What precedes the secret in a webhook or ping URL.
_WEBHOOK_PREFIXES = (
    ("hooks.slack", r"hooks\.slack(?:-gov)?\.com/(?:services|workflows|triggers|commands|actions|app)/"),
    ("discord", r"discord(?:app)?\.com/api/(?:v\d{1,2}/)?webhooks/"),
    ("/api/push/", r"/api/push/(?=[a-z\d]{10,32}\?status=)"),  # Uptime Kuma
    ("rtmp", r"rtmps?://[\w.:-]{1,100}/(?:live2|app)/"),  # a stream key
    ("/ping/", r"/ping/(?=[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})"),  # Pulse, Healthchecks
    ("hc-ping.com", r"hc-ping\.com/"),
    ("office.com", r"\.office\.com/webhook(?:b2)?/(?:[\w-]{36}@)?"),
    ("hooks.zapier", r"hooks\.zapier\.com/hooks/catch/"),
    ("ifttt", r"maker\.ifttt\.com/trigger/[\w/-]{1,100}/key/"),
    ("/hook", r"(?:/bot/v2/hook/|/hooks/(?=[a-z\d]{26}\b))"),  # Lark, Mattermost
    (
        "slack:// discord:// tgram:// pover://",
        r"\b(?:slack|discord|tgram|pover)://(?:\w{1,40}[@:])?",
    ),  # Apprise
)

# Case-sensitive formats that identify a token without any context.
_TOKEN_FORMATS = (
    ("xox xapp- sk-ant-", r"\b(?:xoxe\.)?(?:xox[a-z]|xapp|sk-ant)-[\w-]{10,}"),  # Slack, Anthropic
    ("sk-", r"\bsk-[\w-]{0,40}[A-Za-z0-9]{16}[\w-]*"),  # OpenAI and compatible services
    ("glpat-", r"\bglpat-[\w-]{10,}(?:\.\w\w\.\w{9}\b)?"),  # GitLab
    ("gl gr1348941", r"\b(?:gl(?:rt|dt|ptt|cbt|oas|agent|ft|soat|imt|ffct)-|GR1348941)[\w-]{20,}"),
    (
        "ghp_ gho_ ghu_ ghs_ ghr_ _pat_ k_live_ k_test_ hf_ npm_",  # GitHub, Stripe, Hugging Face, npm
        r"\b(?:gh[pousr]|github_pat|[sr]k_(?:live|test)|hf|npm)_[A-Za-z0-9]{16}\w*",
    ),
    ("akia asia", r"\bA[KS]IA[A-Z0-9]{16}\b"),  # AWS
    ("aiza ya29. gocspx- 1//0", r"\b(?:AIza[\w-]{35}|(?:ya29\.|GOCSPX-|1//0)[\w-][\w.-]{19,})"),  # Google
    ("eyj", r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),  # JWT
    (":", r"(?<!\d)\d{8,10}:[\w-]{35}(?![\w-])"),  # Telegram
    ("sg.", r"\bSG\.[\w-]{16,32}\.[\w-]{16,}"),  # SendGrid
    ("q~", r"(?<![\w~.])[\w~.]{3}\dQ~[\w~.-]{31,34}"),  # Microsoft Entra
    (".atlasv1.", r"\b[A-Za-z0-9]{14}\.atlasv1\.[\w=-]{60,}"),  # Terraform
    ("dapi key-", r"\b(?:dapi|key-)[a-f0-9]{32}\b"),  # Databricks, Mailgun
    ("-us", r"\b[a-f0-9]{32}-us\d{1,2}\b"),  # Mailchimp
    ("$2 $argon2 $6$ $y$", r"\$(?:2[aby]\$\d\d|argon2id?|6|y)\$[\w$./+=,]{40,}"),  # password hashes
    ("mii", rf"\bMII{_BASE64}{{3}}IBA(?:DAN|AK){_BASE64}{{40,}}=*"),  # an RSA key without PEM markers
    (
        "ls0tls1crudjti",
        rf"\bLS0tLS1CRUdJTiB(?:SU0EgUFJJ|QUklW|FQyBQ|PUEVO){_BASE64}+=*",
    ),  # a PEM key in Base64
)
# Case-sensitive prefixes that are followed by a long random string.
_TOKEN_PREFIXES = (
    "AGE-SECRET-KEY-1 AKCp ATATT3 ATBB CCIPAT_ HRKU- NRAK- PMAK- bkua_ dckr_oat_ dckr_pat_ doo_v1_ dop_v1_"
    " dor_v1_ dp.ct. dp.pt. dp.sa. dp.st. dt0c01. eyJrIjoi figd_ fm2_ fo1_ glc_ glsa_ gsk_ hvb. hvr. hvs."
    " lin_api_ nfp_ ntn_ nvapi- ops_eyJ pcsk_ pnb_ pnu_ pplx- pscale_pw_ pscale_tkn_ pul- pypi-AgE r8_"
    " rubygems_ sb_secret_ sbp_ sha256~ shpat_ shpca_ shppa_ shpss_ sntrys_ sntryu_ sq0atp- sq0csp-"
    " sqa_ sqp_ squ_ tskey- whsec_ xai- xkeysib- xsmtpsib-"
)

SECRET_PATTERNS = (
    *_PRIVATE_KEY_PATTERNS,
    # URLs and connection strings.
    _define_pattern("://", r"""://[^\s:/"'[]{0,200}:""", r"""(?!\d+[/?,])[^\s"']{1,500}(?=@)"""),
    _define_pattern("://", "https?://", r"(?=[a-z]{0,60}\d)\w{20,200}+(?=(?::(?:\*\*\*)?)?@)"),
    _define_pattern("@tcp( @unix(", ":", r"[^\s:]{1,200}(?=@(?:tcp|unix)\()"),
    _define_pattern(
        "jdbc:oracle sqlplus expdp impdp rman",
        r"\b(?:jdbc:oracle:\w{3,4}:|(?:sqlplus|expdp|impdp|rman target)(?: -\w{1,10})? )\w{1,50}/",
        r"""[^\s@']{1,200}""",
    ),
    _define_pattern(
        "pwd= password=",
        r"; ?(?:pwd|password)=(?!(?<= ; PWD=)/)",  # sudo logs the working directory as PWD
        r"""\{[^}\n]{1,200}\}|[^;=\n"']{1,200}(?=;)""",
    ),
    # A name and its value.
    _define_pattern("digest", r"\bdigest username=[^\n]{0,500}?\bresponse=", _VALUE),
    _define_pattern("authorization", rf"authorization{_ASSIGNMENT}[a-z-]{{2,30}} {OPAQUE_VALUE}", _VALUE),
    # An indented YAML scalar extends to the end of its line.
    _define_pattern(
        "password passphrase",
        r"(?m:^)[ \t]++\w{0,40}pass(?:word|phrase): ",
        rf"(?!{_PROSE})\w[^\n]*+",
    ),
    _define_pattern(
        "cookie",
        f"cookie{_ASSIGNMENT}",
        rf"""(?!{_PROSE}|(?<=: )[a-z]{{1,20}} [a-z]{{1,20}}\b(?!=)|\*\*\*)(?:{_QUOTED}|[^\n"']+)""",
    ),
    _define_pattern(
        _NAME_KEYWORDS,
        rf"(?P<cause>{_FAILED_ACTION})|(?!(?<=/etc/)passwd: ){SECRET_NAME}{_ASSIGNMENT}(?!{_PROSE}){_SCHEME}",
        f"(?(cause)|{_VALUE})",
    ),
    _define_pattern(_AMBIGUOUS_KEYWORDS, rf"{AMBIGUOUS_NAME}{_ASSIGNMENT}{OPAQUE_VALUE}", _VALUE),
    _define_pattern("key= sig= auth=", "[?&](?:key|sig|auth)=", _VALUE),
    _define_pattern("appid=", r"[?&]appid=(?=\w{20})", _VALUE),
    _define_pattern("code=", r"[?&]code=(?=[\w.~/%-]{20})", _VALUE),
    # The name is itself a value: {"name": "DB_PASSWORD", "value": "x"}, in JSON, YAML or XML.
    _define_pattern(
        "value",
        rf"""(?:name|key)["']?(?: ?[:=] ?|>)["']?[\w.-]{{0,60}}?(?:{SECRET_NAME}|{AMBIGUOUS_NAME})"""
        r"""(?:</\w{3,4}>\s{0,40}<value>(?P<element>)"""
        r"""|["']?,?\s{0,40}["']?\w{0,9}value["']? ?[:=] ?+)""",
        rf"(?(element)[^<]{{1,2000}}|{_VALUE})",
    ),
    # A pair, such as a header tuple or a call's arguments. A lowercase word is another field name.
    _define_pattern(
        "', \",",
        rf"""[(\[] ?b?["'][\w.-]{{0,60}}?(?:{SECRET_NAME}|{AMBIGUOUS_NAME}|cookie)["'], ?""",
        r"""b?(?!["'](?-i:[a-z_]{1,30}|[A-Z_]{1,30})["'])(?:"[^"\n]++"|'[^'\n]++')(?= ?[)\]])""",
    ),
    _define_pattern(
        "</",
        rf"""<(?:[\w:.-]{{0,40}}?{SECRET_NAME}(?: [^<>]{{0,200}}(?<!/))?"""
        rf"""|\w{{1,20}} (?:name|key)="[\w.-]{{0,60}}?{SECRET_NAME}")>""",
        r"(?:<!\[CDATA\[[^\n]{1,500}?\]\]>|[^<]{1,2000})(?=</)",
    ),
    _define_pattern("form-data", rf'form-data; name="[\w.-]{{0,60}}?{SECRET_NAME}"\r?\n\r?\n', r"[^\r\n]++"),
    # PHP prints arguments without their names and does not escape quotes, so all strings are masked together.
    _define_pattern(
        ".php( [internal",
        _PHP_CREDENTIAL_CALL,
        r"""'[^\n]{0,500}?'(?=(?:, [^'\n]{0,300}?)?\)(?![^\s"\\#]))|'[^\n]{1,500}""",
    ),
    # Statements and configuration directives that separate the value with a space.
    _define_pattern(
        "password identified",
        r"\b(?:password(?: e?|\()|identified (?:with \w{1,40} )?by )",
        r"'[^'\n]*'",
    ),
    _define_pattern(
        "pass token key secret identified auth vault",
        r"(?:password|passphrase|(?<![a-z])token|(?:api|access)[ _-]?key(?: provided:)?|secret-string"
        r"|identified by|\b(?-i:PASS|AUTH(?: PLAIN| default)?)|\bvault\W{1,4}(?:login|operator\W{1,4}unseal))"
        f"{_SEPARATOR}{_RANDOM_VALUE}",
        _VALUE,
    ),
    _define_pattern("identified", r"\bidentified by ", r'"[^"\n]*"'),
    _define_pattern("machine", r"\bmachine \S{1,200}\s{1,20}login \S{1,200}\s{1,20}password ", _VALUE),
    _define_pattern(
        "requirepass masterauth rootpw bindpw auth_pass",
        rf"\b(?:requirepass|masterauth|rootpw|bindpw|auth_pass){_SEPARATOR}{OPAQUE_VALUE}",
        _VALUE,
    ),
    _define_pattern(
        "bearer", r"\bbearer[ \t]+", r"(?![a-z]{1,15}\b[^.\w-])(?![a-z]{1,15}\.?$)[\w.~+/=-]{6,}"
    ),
    _define_pattern(
        "basic",
        r"\bbasic ",
        r"(?-i:(?=(?:[a-z\d]{0,20}+[A-Z]){4})(?=\w{0,20}\d))"
        r"(?:[a-z\d+/]{4}){3,}+(?:[a-z\d+/]{2,3}=+)?(?!\w)",
    ),
    # Command lines.
    _define_pattern(
        _NAME_KEYWORDS,
        rf"(?:--(?:[a-z]{{1,20}}-){{0,3}}{SECRET_NAME}|{_ARGUMENT_START}"
        rf"(?:--pass|--creds|-(?:password|token|(?:src|dest)?(?:store|key)pass)))"
        rf"""{_SEPARATOR}(?!["']?-)""",
        _VALUE,
    ),
    # Most programs that take a user with -u take its password with -p. Others take a port or a priority.
    _define_pattern(
        "-p",
        rf"""{_ARGUMENT_START}(?:-u|--user(?:name)?){_SEPARATOR}(?:{_ARGUMENT}){{1,3}}?["']?-p{_SEPARATOR}"""
        rf"""(?!["']?[\d.]{{2,15}}[:/]){OPAQUE_VALUE}""",
        _VALUE,
    ),
    _define_pattern(
        "-a",
        rf"""{_ARGUMENT_START}(?:-a|--?(?:basic-)?auth){_SEPARATOR}["']?[\w.@-]{{1,100}}+:{OPAQUE_VALUE}""",
        _VALUE,
    ),
    _define_pattern(
        "sudo passwd --password-stdin",
        r"\b(?:echo|printf) (?:-n )?",
        r"[^|\n]{1,200}?(?= ?\| ?(?:(?-i:sudo -S)|(?:sudo )?(?:ch)?passwd\b|[^|\n]{0,200}--password-stdin))",
    ),
    *(
        _define_pattern(
            max(command.split(), key=len),
            rf"""\b{command.replace(" ", _SEPARATOR + "[\"']?")}{_SEPARATOR}(?:{_ARGUMENT}){{{index}}}""",
            _VALUE,
        )
        for command, index in _SUBCOMMAND_ARGUMENTS
    ),
    _define_pattern("sshpass", rf"""sshpass{_SEPARATOR}["']?-p{_SEPARATOR}?+""", _VALUE),
    *(
        _define_pattern(
            keywords,
            rf"""(?>{program}(?=[\s"'])(?:(?!; | \| | && )[^\n]){{0,200}}?{_ARGUMENT_START}(?-i:{option}))""",
            rf"""(?<=["']-p)[^"'\n]++(?=["'])|(?!-|["'][,\]]){_VALUE}""",
        )
        for keywords, program, option in _PROGRAM_OPTIONS
    ),
    *(_define_pattern(keywords, prefix, r"[\w/-]+") for keywords, prefix in _WEBHOOK_PREFIXES),
    *(_define_pattern(keywords, "", f"(?-i:{token_format})") for keywords, token_format in _TOKEN_FORMATS),
    _define_pattern(
        _TOKEN_PREFIXES,
        "",
        rf"(?-i:\b(?:{'|'.join(map(re.escape, _TOKEN_PREFIXES.split()))})"
        r"(?=[\w.+/-]{0,40}?(?:[A-Za-z0-9]{20}|[a-z0-9][A-Z]))[\w.+/=-]{19,}[\w=])",
    ),
)
