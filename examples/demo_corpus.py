"""Writes the small corpus that the files in configs/ point to, from text that every Python installation has.

    python examples/demo_corpus.py [FOLDER]

FOLDER (default: corpus) gets prose/*.txt and code/*.jsonl of uneven sizes, a short zen.txt, and a tokenizer with 512
ids. tokens/ holds the code once more, tokenized, in Megatron's .bin and .idx format. chat/ holds generated
conversations, and more/ the data that the guides add in the middle of a run.
"""

import codecs
import json
import random
import struct
import sys
from datetime import date
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 512
END = "<|endoftext|>"


def write_corpus(folder):
    folder = Path(folder)
    for name in ("prose", "code", "tokens", "tokenizer", "chat", "more"):
        (folder / name).mkdir(parents=True, exist_ok=True)

    pages = [topics[name] for name in sorted(topics)]
    for number, part in enumerate([pages[:1], pages[1:4], pages[4:12], pages[12:32], pages[32:]]):
        (folder / "prose" / f"{number}.txt").write_text("\n\n".join(part), encoding="utf-8")

    library, code = Path(json.__file__).parent.parent, []
    zen = codecs.decode((library / "this.py").read_text(encoding="utf-8").split('"""')[1], "rot13")
    (folder / "zen.txt").write_text(zen.replace("\n\n", "\n"), encoding="utf-8")
    for package in ("html", "json", "wsgiref"):
        modules = [path.read_text(encoding="utf-8") for path in sorted((library / package).glob("*.py"))]
        blocks = [block for module in modules for block in module.split("\n\n\n")]
        code += blocks
        lines = [json.dumps({"text": block}) + "\n" for block in blocks]
        (folder / "code" / f"{package}.jsonl").write_text("".join(lines), encoding="utf-8")

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pages, vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")

    write_tokens(folder / "tokens" / "code", [tokenizer.encode(block + END).ids for block in code])

    methods = [method for kind in (bytes, dict, list, set, str) for method in vars(kind).values() if callable(method)]
    docstrings = sorted({" ".join(method.__doc__.split()) for method in methods if method.__doc__})
    (folder / "more" / "docstrings.txt").write_text("\n".join(docstrings), encoding="utf-8")
    write_chats(folder / "chat" / "weekdays.jsonl", 12, about_a_weekday)
    write_chats(folder / "more" / "sums.jsonl", 6, about_a_sum)


def about_a_weekday(draw):
    day = date(draw.randint(1900, 1999), draw.randint(1, 12), draw.randint(1, 28))
    return f"Which weekday was {day}?", f"It was a {day:%A}."


def about_a_sum(draw):
    first, second = draw.randint(1, 999), draw.randint(1, 999)
    return f"What is {first} + {second}?", f"That makes {first + second}."


def write_chats(path, count, exchange):
    """Conversations of one to three questions with their answers."""
    draw, lines = random.Random(0), []
    for _ in range(count):
        messages = [{"role": "system", "content": "Be brief."}]
        for _ in range(draw.randint(1, 3)):
            question, answer = exchange(draw)
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines), encoding="utf-8")


def write_tokens(prefix, documents):
    """The pair of files that Megatron's preprocess_data.py would write."""
    lengths = np.array([len(ids) for ids in documents], "<i4")
    np.concatenate(documents).astype("<u2").tofile(prefix.with_suffix(".bin"))
    version, uint16 = 1, 8
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, uint16, len(lengths), len(lengths) + 1)
    offsets, borders = 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(len(lengths) + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + borders.tobytes())


if __name__ == "__main__":
    write_corpus(sys.argv[1] if len(sys.argv) > 1 else "corpus")
