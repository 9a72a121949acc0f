"""Awkward texts and chats on the real checkpoints' tokenizers, and the answers that depend on them."""

import dataclasses
import itertools

import pytest
import transformers

import decodax

T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BODIES = [
    *("Hello world.", "It costs 2027 . Isn 't it ?", "one\r\ntwo\rthree\n\nfour", "tab\tand  two  spaces"),
    *("a</s>b <s> <pad><unk>", "<|endoftext|>x<|im_end|>", "The <extra_id_0> sat <extra_id_1>.", "今天天气很好。"),
    *("Привет, мир", "مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดีครับ", "🙂👩‍👩‍👧 ok", "e\u0301 é ﬁ ２"),
    *("no\u00a0break\u200bzero", "\x00\x1b[0m\x7f", "▁Ġ <0x0A>", "'quoted' \"twice\" \\n", "x" * 300, "."),
]
EDGES = [("", ""), (" ", ""), ("", " "), ("", "\n"), ("\n", ""), ("", "\r\n"), ("  ", "  "), ("\t", "\t")]
EDGES += [("\ufeff", ""), (" \n", "\n\n")]
TEXTS = [before + body + after for body, (before, after) in itertools.product(BODIES, EDGES)]


def chat(index, text):
    messages = [{"role": "system", "content": TEXTS[index]}] * (index % 2)
    messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes, "}] * (index % 3)
    return messages + [{"role": "user", "content": text}] * (index % 4 > 0 or not index % 3)


@pytest.mark.parametrize("name", [T5, FLAN, GPT2, SMOL, "facebook/bart-large-cnn"])
def test_texts_and_chats_give_transformers_ids_and_come_back_as_its_text(name):
    generator = decodax.load(name)
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    if theirs.chat_template is None:
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        theirs.chat_template = generator.tokenizer.chat_template = template
    chats = [chat(index, text) for index, text in enumerate(TEXTS[3::10])]
    assert (len(set(TEXTS)), len(chats)) == (200, 20)
    for item in [*TEXTS, *chats]:
        if isinstance(item, str):
            expected = theirs(item).input_ids
        else:
            opened = item[-1]["role"] == "assistant"
            ending = {"continue_final_message": opened, "add_generation_prompt": not opened}
            expected = theirs.apply_chat_template(item, return_dict=False, **ending)
        for skip in (True, False):
            pipeline, job = generator.prepare_one([item], None, max_new_tokens=1, skip_special_tokens=skip)
            [request] = job.requests
            assert (request.prefix if request.source is None else request.source.tolist()) == expected
            assert pipeline.text(dataclasses.replace(request, prefix=[]), expected) == theirs.decode(
                expected, skip_special_tokens=skip
            )


def test_a_last_line_break_changes_no_answer():
    generator = decodax.load(FLAN)
    assert generator.tokenizer("Hello world.\n").input_ids == [8774, 296, 5, 1]
    assert [ranked[0].text for ranked in generator.generate(["Name a fruit.\n", "Name a fruit."])] == ["pears"] * 2


def test_t5_continues_a_prefix_keeps_gaps_matches_either_branch_and_is_cut_to_512():
    generator = decodax.load(T5)
    house = "translate English to German: The house is wonderful."
    assert generator.generate(house, decoder_prefixes=["Das Haus"])[0][0].text == " ist wunderbar."
    gaps = generator.generate("The <extra_id_0> walks in <extra_id_1> park", skip_special_tokens=False)[0][0].text
    assert gaps.startswith("<extra_id_0>") and "<extra_id_1>" in gaps
    answers = generator.generate(
        [f"translate English to German: {word}" for word in ("No", "Yes")], constraint=decodax.Regex("^Ja$|^Nein$")
    )
    assert [ranked[0].text for ranked in answers] == ["Nein", "Ja"]
    assert len(generator.prepare_one("word " * 602, None, truncate=True)[1].requests[0].source) == 512


def test_a_prompts_last_space_is_scored_with_what_follows():
    scored = decodax.load(GPT2).score(["Answer: ", "Answer:"], ["Paris", " Paris"])
    assert [result.score for [result] in scored] == pytest.approx([-11.47] * 2, abs=0.01)


def test_an_assistant_goes_on_from_its_opening():
    messages = [{"role": "user", "content": "Count to six."}, {"role": "assistant", "content": "One, two, three,"}]
    assert decodax.load(SMOL).generate(messages, max_new_tokens=5)[0][0].text == " four, five, six"
