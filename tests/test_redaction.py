"""Which settings and which parts of a text are secrets."""

import pytest

from jaxckpt.redaction import REDACTED, is_secret, redact, redact_text

SECRET_NAMES = """
    hf_token api_key password token HF_TOKEN apiKey APIKey apikey hftoken wandb_api_key wandb.key
    db.password db_passwd PGPASSWORD client_secret secret secret_key aws_secret_access_key s3_key
    private_key access_token auth-token my_service_token api_key_2 hf_token_read Authorization
    credentials connection_string github_pat --config.hub.token
    auth --config.auth basic_auth proxyAuth auth_header db_pass DB_PASS db.pass dbpass smtp_pass
    db_pw jwt
"""
OTHER_NAMES = """
    max_tokens eos_token tokenizer rng_key key sort_key label_key rng.key pad_token bosToken
    tokenizer_name token_file password_file api_key_env special_tokens tokens token_type monkey
    decoder_start_token keys author secretary passes key_dim hub_model_id
    pass_at_1 pass forward_pass num_pass eval.pass bypass authority auth_type auth_method
    pw_conv pwd
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_credential_is_a_secret(name):
    assert is_secret(name, "abc123")


@pytest.mark.parametrize("name", OTHER_NAMES.split())
def test_a_setting_of_the_model_is_no_secret(name):
    assert not is_secret(name, "abc123")


def test_a_value_that_cannot_be_a_credential_stays():
    settings = {"use_auth_token": True, "hf_token": "", "api_key": None, "token": 7}
    settings |= {"think_token": "<think>", "gap_token": "[GAP]", "newline_token": "\n"}
    settings |= {"auth": "basic", "use_auth": True, "first_pass": 1, "title": "Bearer bonds"}
    settings |= {"lists": [("a", 1.5)], "url": "https://example.org:8080/a@b?page=2"}
    assert redact(settings) is settings


def test_secrets_are_found_at_any_depth():
    settings = {
        "hub": {"token": "abc", "repo": "a/b"},
        "mirrors": [{"password": 1234}, ("https://me:abc@host/a", 3)],
        "api_keys": {"first": "abc", "others": ["abc"]},
        "argv": ["train.py", "--hf_token", "abc", "--api_key=abc", "--eos_token", "end"],
    }
    assert redact(settings) == {
        "hub": {"token": REDACTED, "repo": "a/b"},
        "mirrors": [{"password": REDACTED}, (f"https://{REDACTED}@host/a", 3)],
        "api_keys": {"first": REDACTED, "others": [REDACTED]},
        "argv": ["train.py", "--hf_token", REDACTED, f"--api_key={REDACTED}", "--eos_token", "end"],
    }
    assert settings["hub"]["token"] == "abc"


@pytest.mark.parametrize(
    "text",
    [
        "Cannot list s3://{}@runs/a: refused",
        "s3:/{}@runs/a",
        "'postgresql+psycopg://{}@db:5432/runs'",
    ],
)
@pytest.mark.parametrize("login", ["me:abc", "me:a/b+c=", "me:a@c", ":abc", "me@x.org:abc"])
def test_a_login_is_taken_out_of_a_url(text, login):
    assert redact_text(text.format(login)) == text.format(REDACTED)


@pytest.mark.parametrize(
    "text",
    [
        "git+https://{}@github.com/a/b@main",
        "GET http://host/me?sv=2022-11-02&sig={}&sp=r failed",
        "https://host/a?X-Amz-Credential={0}&X-Amz-Signature={0}&X-Amz-Security-Token={0}",
        "(https://host/a?access_token={})",
        "HF_TOKEN={0} python train.py --config.api_key={0} --password {0} --max_tokens=5",
        '{{"hub": {{"api_key": "{0}", "eos_token": "end"}}, "cmd": "a --password={0}"}}',
        "{{'hf_token': '{}', 'token': None}}",
        "AccountName=me;AccountKey={};EndpointSuffix=core",
    ],
)
def test_a_credential_is_taken_out_of_a_text(text):
    assert redact_text(text.format("abc%2F123")) == text.format(REDACTED)
    assert redact_text(text.format(REDACTED)) == text.format(REDACTED)


@pytest.mark.parametrize(
    "text", ["Bearer {}", "curl -H 'Authorization: Basic {}' host", "train --db_pass={} --lr=1"]
)
def test_a_login_is_hidden_under_any_name(text):
    assert redact({"note": text.format("SEKRET1")}) == {"note": text.format(REDACTED)}


@pytest.mark.parametrize("flag", ["--config.auth=Bearer {}", "--config.auth='Bearer {}'"])
def test_no_word_of_a_flags_header_is_left(flag):
    assert "SEKRET" not in redact_text(flag.format("SEKRET"))


def test_a_well_known_token_is_hidden_under_any_name():
    assert redact({"note": "use hf_" + "a" * 34}) == {"note": f"use {REDACTED}"}


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/name@main/model.safetensors",
        "gs://bucket/12:30/me@host",
        "ssh://git@github.com/a/b",
        "http://[::1]:80/a@b",
        "runs/lr=0.1,eos_token=end,rng_key=3/step_00000001",
        "Pass use_auth_token=True, or write to me@example.org.",
    ],
)
def test_text_without_credentials_stays(text):
    assert redact_text(text) is text
