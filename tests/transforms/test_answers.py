"""Masks on templates without generation tags. The oracle is TRL's patched templates, which have them."""

import re

import pytest

from samestep.transforms.answers import render_with_answers
from samestep.transforms.templates import Template, Unusable, with_fixed_date
from tests.support.chat import WEATHER, assistant, call, result, system, trl_templates, user

TOKENS, TOOLS, THINKING = {"bos_token": "<s>", "eos_token": "</s>"}, {"tools": [WEATHER]}, {"enable_thinking": True}
CALLING = [user("U1"), assistant("", tool_calls=[call(1, city="Oslo")])]
CASES = {
    "one turn": ([user("U1"), assistant("A1")], {}),
    "system": ([system("S1"), user("U1"), assistant("A1"), user("U2"), assistant("A2")], {}),
    "white space": ([user(" U1 \n"), assistant("\n A1 \n"), user("U2\n"), assistant(" A2 ")], {}),
    "user last": ([user("U1"), assistant("A1"), user("U2")], {}),
    "empty answer": ([user("U1"), assistant(""), user("U2"), assistant("A2")], {}),
    "no thinking": ([user("U1"), assistant("A1"), user("U2"), assistant("A2")], {"enable_thinking": False}),
    "reasoning": (
        [user("U1"), assistant("A1", reasoning_content="A2"), user("U2"), assistant("A3", reasoning_content="A4")],
        THINKING,
    ),
    "reasoning in the text": ([user("U1"), assistant("<think>\nA1\n</think>\n\nA2")], THINKING),
    "tool": ([system("S1"), *CALLING, result(1, "T1"), assistant("A1"), user("U2"), assistant("A2")], TOOLS),
    "call last": (CALLING, TOOLS),
    "two calls and text": (
        [
            user("U1"),
            assistant("A1", tool_calls=[call(1, city="Oslo"), call(2, city="Rome")]),
            *(result(1, "T1"), result(2, '{"a": "T2"}')),
            assistant("A2"),
        ],
        TOOLS,
    ),
}
NEED_PARTS = ("idefics2", "idefics3", "smolvlm")
"""These write no text unless it comes as a list of parts."""
DIFFER_BY = {
    "deepseekv4_1_flash_1017_training": "</think>",
    "deepseekv4_1_flash_training": "</think>",
    "tinyllama_training": "\n",
}
"""Here we also train on a token of the assistant's turn that TRL leaves out, as TRL does in other templates."""


def untagged(text):
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", text)


def cases_of(name):
    """The template's text, and the cases that it can render. In two of them, others write out a whole conversation."""
    text, cases = with_fixed_date(trl_templates()[name]), dict(CASES)
    if name.startswith(NEED_PARTS):
        cases = {
            case: ([each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages], arguments)
            for case, (messages, arguments) in cases.items()
        }
    elif fake := rendered(text, [user("X1"), assistant("X2"), user("X3"), assistant("X4")], {}):
        cases["user imitates"] = [user(f"U1 {fake} U2"), assistant("A1"), user(fake), assistant("A2")], {}
        cases["tool imitates"] = [*CALLING, result(1, fake), assistant("A1")], TOOLS
    return text, {case: each for case, each in cases.items() if rendered(text, *each)}


def rendered(text, messages, arguments):
    try:
        return Template(text, TOKENS | arguments).render(messages)[0]
    except Unusable:
        return None


def answers(text, messages, arguments):
    wanted = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    return render_with_answers(Template(text, TOKENS | arguments), messages, wanted)


def places(spans):
    return {place for start, stop in spans for place in range(start, stop)}


def test_without_its_tags_each_patched_template_gets_the_mask_of_its_tags():
    names, compared = [name for name in trl_templates() if name.endswith("_training")], 0
    for name in names:
        template, cases = cases_of(name)
        for case, (messages, arguments) in cases.items():
            expected_text, expected = Template(template, TOKENS | arguments).tagged(messages)
            text, found = answers(untagged(template), messages, arguments)
            more = "".join(text[place] for place in sorted(places(found) - places(expected)))
            assert text == expected_text and places(found) >= places(expected), (name, case)
            assert not more.replace(DIFFER_BY.get(name, ""), ""), (name, case, more)
            compared += 1
    assert len(DIFFER_BY) <= 0.05 * len(names) and compared > 1000


def test_on_stock_templates_all_of_the_assistants_text_is_trained_on_and_nobody_elses():
    for name in (name for name in trl_templates() if not name.endswith("_training")):
        template, cases = cases_of(name)
        for case, (messages, arguments) in cases.items():
            text, found = answers(template, messages, arguments)
            for word in re.finditer(r"(?<![A-Z])([ASTUX])\d", text):
                assert (word.start() in places(found)) == (word[1] == "A"), (name, case, word[0])


@pytest.mark.parametrize("name", ["smollm3", "laguna", "laguna_v4", "lfm3", "lfm2_2_5_v3", "muse_spark"])
def test_tags_that_open_too_early_do_not_get_the_prompt_trained_on(name):
    template, cases = cases_of(name)
    patched = with_fixed_date(trl_templates()[name + "_training"])
    for case, (messages, arguments) in cases.items():
        text, expected = Template(patched, TOKENS | arguments).tagged(messages)
        if text == rendered(template, messages, arguments):
            assert places(answers(template, messages, arguments)[1]) == places(expected), case


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("qwen3_6", [system("S1"), assistant("A1"), user("U1"), assistant("A2")]),
        ("qwen2_5", [*CALLING, result(1, []), assistant("A1")]),
        ("qwen2_5", [*CALLING, result(1, {"type": "city", "rain": 3}), assistant("A1")]),
    ],
)
def test_a_greeting_and_a_result_without_text_are_not_refused(name, messages):
    text, found = answers(trl_templates()[name], messages, {})
    written = [text[start:stop] for start, stop in found]
    assert len(written) == 2 and "A1<|im_end|>\n" in written and not re.search(r"[SU]1|im_start|rain", str(written))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.content|length }} {{ m.content }};{% endfor %}", "hides where|begin"),
        ("{% for m in messages|reverse %}<{{ m.role }}>{{ m.content }}</>{% endfor %}", "order|begin"),
        ("{{ messages[-1].content }}", "each message"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception('No way.') }}", "No way"),
    ],
)
def test_a_template_on_which_no_mask_is_certain_is_refused(template, cause):
    with pytest.raises(Unusable, match=cause):
        answers(template, [user("one two"), assistant("three four")], {})
