"""A tokenizer, a stop token or a chat template that does not parse, or does not fit the vocabulary."""

import pytest

import ckptfix
from tests.support import EXAMPLE, TRAINED_EXAMPLE, TRAINED_REFERENCE, codes, editing_json
from tests.validators.checking import assert_found, assert_refused

PAGE = "<!DOCTYPE html><html><body>Sign in</body></html>"
BROKEN = [
    ("tokenizer.json", lambda text: text[: len(text) // 2], "tokenizer-invalid"),
    ("tokenizer.json", lambda text: PAGE, "tokenizer-invalid"),
    ("tokenizer.json", lambda text: "{}", "tokenizer-invalid"),
    ("tokenizer.json", lambda text: "", "tokenizer-invalid"),
    ("chat_template.jinja", lambda text: text + "{% break %}", "chat-template-invalid"),
    ("chat_template.jinja", lambda text: text + "{{ " + "9" * 5000 + " }}", "chat-template-invalid"),
    ("tokenizer_config.json", lambda text: PAGE, "json-invalid"),
    ("chat_template.jinja", lambda text: text + "{% if messages %}", "chat-template-invalid"),
    ("chat_template.jinja", lambda text: text + "{{ messages | no_such_filter }}", "chat-template-invalid"),
    ("chat_template.jinja", lambda text: PAGE, "chat-template-invalid"),
]


@pytest.mark.parametrize(("file", "damage", "code"), BROKEN)
def test_a_file_that_does_not_parse(file, damage, code, copy, out):
    path = copy(TRAINED_EXAMPLE) / file
    path.write_text(damage(path.read_text()))
    assert_found(path.parent, code, file, forward=False)
    assert_refused(path.parent, out, code)
    assert ckptfix.convert(path.parent, out, engine_flags=["--tokenizer", TRAINED_REFERENCE]).ok


def test_a_tokenizer_with_more_tokens_than_the_model(copy):
    folder = copy(TRAINED_REFERENCE)
    with editing_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 2048, "content": "<new>"})
    assert_found(folder, "tokenizer-too-large", "tokenizer.json", forward=False)
    flagged = ckptfix.verify(TRAINED_REFERENCE, forward=False, engine_flags=["--tokenizer", folder])
    assert codes(flagged) == {"tokenizer-too-large"}


def test_a_token_that_only_the_tokenizers_config_adds(copy):
    folder = copy(TRAINED_REFERENCE)
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["eos_token"] = "<|end|>"
    assert_found(folder, "tokenizer-too-large", "tokenizer.json", forward=False)


@pytest.mark.parametrize(("encoding", "code"), [("utf-16", "json-encoding"), ("latin-1", "chat-template-invalid")])
def test_a_template_that_is_not_utf8(encoding, code, copy):
    path = copy(TRAINED_REFERENCE) / "chat_template.jinja"
    path.write_text(path.read_text() + "{# caf\u00e9 #}", encoding)
    assert codes(ckptfix.verify(path.parent, quick=True)) == {code}


@pytest.mark.parametrize("token", [2048, [2, 200002], -1, "</s>"])
def test_a_stop_token_outside_the_vocabulary(token, copy):
    folder = copy(TRAINED_EXAMPLE)
    with editing_json(folder / "generation_config.json") as generation:
        generation["eos_token_id"] = token
    assert_found(folder, "stop-token-invalid", "generation_config.json", quick=True)


def test_a_template_in_the_config_counts_where_there_is_no_file(copy):
    folder = copy(TRAINED_REFERENCE)
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["chat_template"] = [{"name": "default", "template": "{% for message in messages %}"}]
    assert ckptfix.verify(folder, quick=True).ok
    (folder / "chat_template.jinja").unlink()
    assert_found(folder, "chat-template-invalid", "tokenizer_config.json", quick=True)


def test_what_transformers_adds_to_jinja_compiles(copy):
    folder = copy(TRAINED_REFERENCE)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{%- generation -%}{{ m | tojson(indent=2) }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%Y') }}{% if not messages %}{{ raise_exception('none') }}{% endif %}"
    )
    assert ckptfix.verify(folder, quick=True, strict=True, gpu="h100").ok


def test_convert_keeps_a_warning_that_it_cannot_repair(copy, out):
    with editing_json(copy(EXAMPLE) / "generation_config.json") as generation:
        generation["eos_token_id"] = [200002, 200012]
    source = out.parent / "source"
    assert "stop-token-invalid" in codes(ckptfix.verify(source, quick=True), "warning")
    assert "stop-token-invalid" in codes(ckptfix.convert(source, out), "warning")
