"""Keeps passwords, tokens and keys out of what is stored, logged or printed.

`redact` is for settings and metadata, and `redact_text` for messages. Neither is ever applied to
a training state, whose leaves are stored as they are, whatever their names.
"""

import itertools
import operator
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"
"""What stands in the place of a secret."""

_PASSWORD_WORDS = frozenset({"password", "passwd", "passphrase"})
_SECRET_LAST_WORDS = frozenset(
    {"secret", "secrets", "credential", "credentials", "creds", "authorization", "bearer"}
    | {"cookie", "webhook", "passwords"}
)
_SERVICES = frozenset(
    {"anthropic", "aws", "azure", "comet", "gcp", "gcs", "gemini", "gh", "github", "gitlab"}
    | {"google", "hf", "hub", "huggingface", "kaggle", "mlflow", "neptune", "openai"}
    | {"s3", "slack", "wandb"}
)
_CREDENTIAL_KINDS = _SERVICES | frozenset(
    {"access", "account", "api", "auth", "bearer", "encryption", "license", "oauth", "private"}
    | {"refresh", "sas", "secret", "security", "signing", "ssh", "storage", "subscription"}
)
"""A "key" or a "token" that follows one of these words is a credential."""
_VOCABULARY_KINDS = frozenset(
    {"audio", "begin", "blank", "boi", "bos", "class", "cls", "delimiter", "end", "eod", "eoi"}
    | {"eol", "eom", "eos", "eot", "first", "image", "last", "mask", "next", "oov", "pad"}
    | {"padding", "per", "placeholder", "pooling", "prefix", "prompt", "sentinel", "sep"}
    | {"separator", "sos", "special", "start", "stop", "suffix", "unk", "unknown", "video"}
)
"""A "token" in a name with one of these words belongs to a model's vocabulary."""
_LOGINS = _SERVICES | frozenset(
    {"admin", "api", "auth", "basic", "database", "db", "email", "ftp", "http", "key", "keystore"}
    | {"ldap", "login", "mail", "mongo", "mongodb", "mysql", "pg", "postgres", "proxy", "redis"}
    | {"registry", "root", "sftp", "smtp", "sql", "ssh", "user"}
)
"""A "pass" that follows one of these words is a password, unlike that of `forward_pass`."""
_AUTH_METHODS = frozenset(
    {"basic", "bearer", "default", "digest", "kerberos", "none", "oauth", "oauth2", "token"}
)
"""A value of `auth` that only says how to log in."""
_DESCRIPTIONS = frozenset(
    {"dir", "env", "file", "filename", "format", "len", "length", "name", "path", "type", "var"}
)
"""A name that ends in one of these, as `password_file` does, only describes a secret."""

_WORD = re.compile(r"[sS]3|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_JOINED_WORDS = re.compile(r"(.+?)(key|token|password|secret)|(db|pg|ssh)(pass|pwd?)")
_VOCABULARY_TOKEN = re.compile(r"\s*(<.*>|\[.*\]|\W*)\s*", re.DOTALL)

# Each repetition below has a bound or starts only once in a word, so long text takes linear time.
_URL_PASSWORD = re.compile(
    # A password can hold "/", as AWS's keys do, and "@". But "host:80/a@b" has a port.
    r"(://|\b(?:s3|gs|az):/)[^\s/:\[]{0,256}:(?![0-9]{1,5}/)[^\s@]{0,2048}(?:@[^\s/@]{0,256})*@"
)
_URL_TOKEN = re.compile(r"(https?://)[^\s/@?#\"']{1,2048}@", re.IGNORECASE)
_URL_QUERY = re.compile(r"\?[^\s\"']+")
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]{1,100})=([^\s&#\"')]+)")
_URL_SIGNATURES = frozenset({"sig", "signature", "key", "auth", "jwt"})
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])([\w.-]{1,200})="  # name=value
    r"|(?<![\w.-])(--[\w.-]{1,200}) +(?![ -])"  # --name value
    r"|[\"']([\w.-]{1,200})[\"']: ?(?=[\"'])"  # "name": "value", in JSON or a dict's repr
)
_ASSIGNED_VALUE = re.compile(r"\"((?:[^\"\\\n]|\\.){0,8192})\"|'([^'\n]{0,8192})'|([^\s&;,\"')]+)")
_NO_VALUES = frozenset({"None", "True", "False", "null", "true", "false", "..."})
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{34}\b|gh[pousr]_[A-Za-z0-9]{36}\b|github_pat_\w{50,}"
    r"|sk-(?:proj|ant)-[\w-]{40,})"
)
"""Tokens of the Hugging Face Hub, GitHub, OpenAI and Anthropic, under any name."""
_HEADER_VALUE = re.compile(
    r"((?i:\bauth(?:orization)?[\"']?[=:] ?[\"']?(?:bearer|basic|token)) )[\w.~+/=-]+"
    r"|(\bBearer )(?=[A-Za-z]{0,256}[0-9_])[\w.~+/=-]{6,}"
)
"""HTTP's credentials. Outside a header, only a digit or "_" tells a token from a word."""


def is_secret(name: str, value: object) -> bool:
    """Whether a setting is a secret as a whole, such as `hf_token`, `apiKey` or `db.password`.

    The value counts too. `use_auth_token=True`, `token=7` and `think_token="<think>"` are no
    secrets, nor is a secret that was left empty. `max_tokens`, `eos_token`, `tokenizer` and
    `rng_key` never are.
    """
    if value is None or isinstance(value, bool):
        return False
    words = _words(name)
    if not words or words[-1] in _DESCRIPTIONS:
        return False
    if not isinstance(value, str | bytes):
        # A password of digits is a number once YAML has read it.
        is_number = isinstance(value, int | float)
        return is_number and (_ends_in_password(words) or words[-2:] == ["api", "key"])
    if not value:
        return False
    if _names_a_credential(words):
        return True
    if words[-1] == "auth":
        return not (isinstance(value, str) and value.lower() in _AUTH_METHODS)
    if words[-1] != "token" or _VOCABULARY_KINDS.intersection(words):
        return False
    return not (isinstance(value, str) and _VOCABULARY_TOKEN.fullmatch(value))


def redact(value: Any, name: str = "") -> Any:
    """Returns settings with each secret replaced by `REDACTED`, at any depth.

    It looks into mappings, lists and tuples, and applies `redact_text` to all other text. What
    holds no secret is returned as it is, so `redact(value, name) is value` tells that there is
    none. The argument is never changed.

    Args:
        value: One setting's value, or a container of settings.
        name: The name of that setting or container, if it has one.
    """
    if isinstance(value, Mapping):
        items = {_redact_key(key): _redact_item(name, key, item) for key, item in value.items()}
        if all(key in items and items[key] is item for key, item in value.items()):
            return value
        return items
    if isinstance(value, list | tuple):
        return _redact_sequence(value, name)
    if is_secret(name, value):
        return REDACTED
    if isinstance(value, str):
        return redact_text(value)
    return value


def redact_text(text: str) -> str:
    """Returns text without the credentials in its URLs, and in flags such as `--api_key=...`.

    Text that has none is returned as it is.
    """
    redacted = _HEADER_VALUE.sub(rf"\1\2{REDACTED}", redact_urls(text))
    redacted = _KNOWN_TOKEN.sub(REDACTED, _redact_assignments(redacted))
    return text if redacted == text else redacted


def redact_urls(text: str) -> str:
    """Returns text without the user names, passwords and signatures of the URLs in it."""
    if ":/" not in text:
        return text
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}@", text)
    text = _URL_TOKEN.sub(rf"\1{REDACTED}@", text)
    return _URL_QUERY.sub(lambda query: _URL_PARAMETER.sub(_redact_parameter, query[0]), text)


def _words(name: str) -> list[str]:
    """Splits the last part of `a.b/hfToken2`, `HF_TOKEN` or `hftoken` into "hf" and "token"."""
    last_part = re.split(r"[./]", name[-200:])[-1]
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(last_part)):
        joined = _JOINED_WORDS.fullmatch(word)
        if joined:
            words += filter(None, joined.groups())
        elif not word.isdigit():
            words.append(word)
    if words in (["key"], ["pass"], ["pw"], ["pwd"]):
        # `wandb.key` and `db.pass` are credentials, and `rng.key` is not.
        words = re.split(r"[./]", name[-200:].lower())[-2:]
    return words


def _names_a_credential(words: list[str]) -> bool:
    if _PASSWORD_WORDS.intersection(words) or words[-1] in _SECRET_LAST_WORDS:
        return True
    if len(words) > 1 and words[-1] in ("pwd", "pat"):
        return True
    if _ends_in_password(words) or words[-1] == "jwt" or words[-2:] == ["auth", "header"]:
        return True
    for first, second in itertools.pairwise(words):
        if first in _CREDENTIAL_KINDS and second in ("key", "keys", "token", "tokens"):
            return True
        if (first, second) in (("connection", "string"), ("webhook", "url")):
            return True
    return False


def _ends_in_password(words: list[str]) -> bool:
    if words[-1] in ("pass", "pw", "pwd"):
        return len(words) > 1 and words[-2] in _LOGINS
    return words[-1] in _PASSWORD_WORDS


def _redact_key(key: Any) -> Any:
    return redact_text(key) if isinstance(key, str) else key


def _redact_item(group: str, key: Any, item: Any) -> Any:
    """All the text in a group such as `credentials` or `api_keys` is secret."""
    words = _words(group)
    if words and words[-1] not in _DESCRIPTIONS and _names_a_credential(words):
        return redact(item, group)
    return redact(item, f"{group}.{key}" if group else str(key))


def _redact_sequence(values: list[Any] | tuple[Any, ...], name: str) -> Any:
    items = []
    previous = None
    for value in values:
        # A command line can give a flag and its value as two items.
        if _is_flag(previous) and not _is_flag(value) and is_secret(str(previous), value):
            items.append(REDACTED)
        else:
            items.append(redact(value, name))
        previous = value
    if all(map(operator.is_, items, values)):
        return values
    return items if isinstance(values, list) else tuple(items)


def _is_flag(value: object) -> bool:
    return isinstance(value, str) and value.startswith("--") and "=" not in value


def _redact_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    if name.lower().rpartition("-")[2] in _URL_SIGNATURES or is_secret(name, value):
        return f"{name}={REDACTED}"
    return parameter[0]


def _redact_assignments(text: str) -> str:
    """Hides the values of `HF_TOKEN=...`, `--password ...` and `"api_key": "..."`."""
    pieces = []
    copied = 0
    for assignment in _ASSIGNMENT.finditer(text):
        name = assignment[assignment.lastindex or 0]
        if assignment.start() < copied or not is_secret(name, "some text"):
            continue
        found = _ASSIGNED_VALUE.match(text, assignment.end())
        if not found:
            continue
        start, end = found.span(found.lastindex or 0)  # Without the quotes.
        if text[start:end] not in _NO_VALUES and is_secret(name, text[start:end]):
            pieces += [text[copied:start], REDACTED]
            copied = end
    return "".join([*pieces, text[copied:]])
