from functools import cache

import pytest

from tests.support.checkpoints.judging import check_model, edited, messages
from tests.support.checkpoints.llama import checkpoint, llama_weights

SETTINGS = "tokenizer_config.json"


@cache
def base():
    return checkpoint(llama_weights())


def for_each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{{ m.content | fromjson }}", "fail", "does not compile"),
        ("{{ m.content is sensible }}", "fail", "does not compile"),
        ("{% if m.role %}{{ m.content | fromjson }}{% endif %}", "fail", "the filter 'fromjson'"),
        ("{{ m.content }}{% if tools %}{{ tools | dump }}{% endif %}", "warn", "the filter 'dump'"),
        ("{{ m.content | dump if m.role == 'assistant' else m.content }}", "fail", "'dump'"),
        ("{{ m.content if m.content is string else m.content | dump }}", "warn", "'dump'"),
        ("{{ messages.append(m) }}", "fail", "fails on every sample conversation"),
        ("{{ m.content }}{{ today() }}", "fail", "'today' is undefined"),
        ("{{ m.source.language }}", "warn", "fails on every sample conversation"),
        ("{{ m.role }}: {{ m.value }}", "warn", "leaves the user's message out"),
        ("{{ m.content[0].text }}", "pass", ""),
        ("{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}", "pass", ""),
        ("{{ m.content if messages[0].role == 'system' else raise_exception('no') }}", "pass", ""),
    ],
)
def test_the_default_template(tmp_path, body, status, words):
    seen = check_model(tmp_path, base() | {"chat_template.jinja": for_each_message(body).encode()})
    assert (seen.status, seen.not_checked) == (status, [])
    assert words in messages(seen)


def test_a_template_that_refuses_every_sample_is_not_checked(tmp_path):
    files = edited(base(), SETTINGS, chat_template="{{ raise_exception('give a language') }}")
    seen = check_model(tmp_path, files)
    assert seen.status == "pass"
    assert "give a language" in seen.not_checked[0].reason


def test_named_templates_must_compile_too(tmp_path):
    good, bad = for_each_message("{{ m.content }}"), "{{ tools | dump }}"
    listed = [{"name": "default", "template": good}, {"name": "tool_use", "template": bad}]
    seen = check_model(tmp_path / "listed", edited(base(), SETTINGS, chat_template=listed))
    assert f"{SETTINGS}: its chat template 'tool_use' does not compile" in messages(seen)
    file = "additional_chat_templates/tool_use.jinja"
    files = base() | {"chat_template.jinja": good.encode(), file: bad.encode()}
    assert check_model(tmp_path, files).finding("model.bad_tokenizer").subject == file


def test_a_broken_template_that_a_file_overrides_is_harmless(tmp_path):
    files = edited(base(), SETTINGS, chat_template="{% for")
    files["chat_template.jinja"] = for_each_message("{{ m.content }}").encode()
    assert check_model(tmp_path, files).findings == []
