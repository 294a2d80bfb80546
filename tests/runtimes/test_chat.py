import json

import pytest
import transformers

import engram_deploy as ed
from engram_deploy.models.spec import ChatSpec
from engram_deploy.runtimes.text.chat import render_chat
from tests.huggingface_models import save_model

TEMPLATE = """{{ bos_token }}
{% for m in messages %}
    {% if m.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
    {% generation %}{{ m.role }}: {{ m.content | tojson }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
MESSAGES = [{"role": "system", "content": "café <b>"}, {"role": "user", "content": "{{ 1 }}"}]


@pytest.mark.parametrize("place", ["file", "config", "named"])
def test_the_prompt_equals_that_of_transformers(cli, tmp_path, place):
    source = tmp_path / "source"
    save_model(source)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    settings["eos_token"] = {"content": "</s>", "__type": "AddedToken"}
    if place == "file":
        (source / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")
    else:
        named = [{"name": "default", "template": TEMPLATE}]
        settings["chat_template"] = TEMPLATE if place == "config" else named
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    ed.export(source, tmp_path / "b", verify=False)
    expected = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    options = ["--system", MESSAGES[0]["content"], "--prompt", MESSAGES[1]["content"], "--json"]
    result = cli("generate", tmp_path / "b", "--chat", *options)
    assert json.loads(result.out)["prompt_ids"] == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ('{{ raise_exception("roles must alternate") }}', "roles must alternate"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "characters"),
        ("{% if", "template failed"),
    ],
)
def test_a_template_can_only_write_text(template, message):
    with pytest.raises(ed.InputError, match=message):
        render_chat(ChatSpec(template=template, tokens={}), MESSAGES)


RICH = """{% for t in tools or [] %}{{ t | tojson(indent=1) }}{% endfor %}
{% for m in messages %}{{ m.content }}|{{ m.reasoning_content }}|{{ 'tool_calls' in m }}{% endfor %}
{% if enable_thinking is false %}now{% endif %}{{ documents }}{{ add_generation_prompt }}"""
TOOLS = [{"name": "add", "parameters": {"é": None}}]


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"tools": TOOLS},
        {"tools": []},
        {"enable_thinking": False},
        {"add_generation_prompt": False},
    ],
)
def test_tools_variables_and_none_are_passed_as_transformers_does(cli, tmp_path, extra):
    save_model(source := tmp_path / "source")
    named = [{"name": "default", "template": RICH}, {"name": "tool_use", "template": "T" + RICH}]
    (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    model = ed.load(ed.export(source, tmp_path / "b", verify=False).path, "cpu")
    theirs = transformers.AutoTokenizer.from_pretrained(source)

    def expected(messages):
        return theirs.apply_chat_template(messages, **{"add_generation_prompt": True} | extra)[
            "input_ids"
        ]

    messages = [{"role": "assistant", "content": None, "tool_calls": None, "reasoning": "why"}]
    assert model.encode_chat(messages, **extra) == expected(messages)
    (tmp_path / "tools.json").write_text(json.dumps(extra.get("tools")), "utf-8-sig")
    flags = [f"--chat-variable={k}={json.dumps(v)}" for k, v in extra.items() if k != "tools"]
    flags += ["--tools", tmp_path / "tools.json", "--max-new-tokens", 1, "--json"]
    result = cli("generate", tmp_path / "b", "--chat", "--prompt", "hi", *flags)
    assert json.loads(result.out)["prompt_ids"] == expected([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [print]}, "JSON"),
        ({"tools": "add"}, "schemas"),
        ({"continue_final_message": 1}, "lacks"),
    ],
)
def test_what_a_template_cannot_take_is_refused(given, message):
    with pytest.raises(ed.InputError, match=message):
        render_chat(ChatSpec(template="", tokens={}), MESSAGES, **given)


def test_chat_without_a_template_is_refused(cli, small):
    result = cli("generate", small.bundle, "--chat", "--prompt", "ACGT")
    assert result.status == 2 and "no chat template" in result.err
