import pytest
import tiny

import decodax

HELLO = [{"role": "user", "content": "{{ 7 * 7 }} é"}]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
TURNS += "{% if add_generation_prompt %}<assistant>{% endif %}"


def prompt(template, messages, **options):
    """The text that the model is given."""
    config = {"chat_template": template} if template else {}
    generator = decodax.Generator(tiny.model(tiny.WIDE_DECODER), tiny.byte_level(), tokenizer_config=config)
    return tiny.byte_level().decode(generator.prepare_one(messages, None, **options)[1].requests[0].prefix)


def test_a_conversation_goes_through_the_template_and_gains_no_second_special_token():
    template = "{% for m in messages %}w3 {{ m.content }} {{ eos_token }} {% endfor %}"
    template += "{% if add_generation_prompt %}w4{% endif %}"
    config = {"chat_template": template, "eos_token": {"content": "</s>"}}
    generator = decodax.Generator(
        tiny.model(), tiny.tokenizer(closing=True), defaults={"max_new_tokens": 4}, tokenizer_config=config
    )
    messages = [{"role": "user", "content": "w9"}]
    assert generator.generate(messages) == generator.generate([messages]) == generator.generate([[3, 9, 1, 4]])


def test_a_message_stays_text():
    template = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert prompt([{"name": "default", "template": template}], HELLO) == '"{{ 7 * 7 }} é"'


@pytest.mark.parametrize(
    ("last", "options", "ending"),
    [
        ({"content": "One, two,"}, {}, "<assistant>One, two,"),
        ({"content": "One"}, {"decoder_prefix": ", two"}, "<assistant>One, two"),
        ({"content": "One"}, {"chat_template_kwargs": {"continue_final_message": False}}, "<assistant>One.<assistant>"),
        ({"content": None, "tool_calls": [{}]}, {}, "<assistant>.<assistant>"),
    ],
)
def test_an_assistants_opening_is_continued(last, options, ending):
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", **last}]
    assert prompt(TURNS, messages, **options) == "<user>Count." + ending


def test_tools_and_keywords_reach_the_template():
    template = "{{ tools[0].name if tools }}{% if enable_thinking is false %} quick{% endif %}:"
    assert prompt(template, HELLO, tools=[{"name": "add"}]) == "add:"
    assert prompt(template, HELLO, chat_template_kwargs={"enable_thinking": False}) == " quick:"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content }}", "hi you"),
        ("{{ '>' + messages[0].content }}", ">hi you"),
        ("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}", "[hi][ you]"),
    ],
)
def test_parts_of_text_are_never_printed_as_python(template, expected):
    parts = [{"type": "text", "text": "hi"}, {"type": "text", "text": " you"}]
    assert prompt(template, [{"role": "user", "content": parts}]) == expected


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (None, HELLO, {}, "no chat template"),
        (TURNS, [{"role": "user", "text": "hi"}], {}, "needs a 'role' and a 'content'"),
        (TURNS, [{"role": "user", "content": None}], {}, "needs a 'role' and a 'content'"),
        (TURNS, [{"role": "user", "content": [{"type": "image"}]}], {}, "neither a text nor a list of text parts"),
        (TURNS, HELLO, {"tools": [{"name": "add"}]}, "never reads 'tools'"),
        (TURNS, HELLO, {"chat_template_kwargs": {"think": False}}, "never reads 'think'"),
        (TURNS, HELLO, {"chat_template_kwargs": {"max_length": 3}}, "cannot take 'max_length'"),
        (TURNS, "hi", {"tools": [{"name": "add"}]}, "is not a conversation"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, {}, "roles must alternate"),
        ("{{ 1 / 0 }}", HELLO, {}, "input 0 fails in the chat template .*division by zero"),
        ("{% if %}", HELLO, {}, "fails in the chat template"),
        ("{{ messages.__class__.__mro__ }}", HELLO, {}, "unsafe"),
        ("{{ messages.clear() }}", HELLO, {}, "unsafe"),
    ],
)
def test_a_bad_conversation_or_template_is_refused_in_one_line(template, messages, options, message):
    with pytest.raises(ValueError, match=message) as error:
        prompt(template, messages, **options)
    assert "\n" not in str(error.value)
