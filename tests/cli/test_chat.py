import sys

import pytest

from tests.cli.support import deepspeed_config
from tests.support.chat import SMOL, assistant, smol, system, user, write_jsonl


@pytest.fixture
def section(tmp_path):
    smol()
    talks = [("Hi", "Hello.\x1b[2J"), ("Hi", "long " * 50), ("long " * 50, "Hello.")]
    rows = [{"messages": [system("S"), user(question), assistant(answer)]} for question, answer in talks]
    return {"data": {"chat": write_jsonl(tmp_path / "chat.jsonl", rows)}, "tokenizer": SMOL, "seed": 0}


@pytest.mark.parametrize("pack", [{"pack": {"seq_length": 32}}, {}])
def test_show_marks_the_trained_tokens_and_colours_them_on_a_terminal(cli, section, pack, monkeypatch):
    words = "show", deepspeed_config(section | pack, 3), "--step", 1
    context = r"context  <|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    answer = r"      trained  Hello.\x1b[2J<|im_end|>\n"
    plain = cli.text(*words)
    assert f"{context}\n{answer}\n" in plain and "\x1b" not in plain
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"{context}\n\x1b[32m{answer}\x1b[0m\n" in cli.text(*words)


def test_check_counts_what_is_truncated_and_left_out(cli, section):
    config = deepspeed_config(section | {"pack": {"seq_length": 32}, "repeat": False}, 1)
    expected = "Of the first 3 examples of data, 1 were truncated to fit a sample, and 1 were left out."
    assert expected in cli.text("check", config, "--ranks", 1)
