"""Writes the small corpus that the files in configs/ point to, from text that every Python installation has.

    python examples/demo_corpus.py [FOLDER]

FOLDER (default: corpus) gets prose/*.txt and code/*.jsonl of uneven sizes, and a tokenizer with 512 ids.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 512
END = "<|endoftext|>"


def write_corpus(folder):
    folder = Path(folder)
    for name in ("prose", "code", "tokenizer"):
        (folder / name).mkdir(parents=True, exist_ok=True)

    pages = [topics[name] for name in sorted(topics)]
    for number, part in enumerate([pages[:1], pages[1:4], pages[4:12], pages[12:32], pages[32:]]):
        (folder / "prose" / f"{number}.txt").write_text("\n\n".join(part), encoding="utf-8")

    library = Path(json.__file__).parent.parent
    for package in ("html", "json", "wsgiref"):
        modules = [path.read_text(encoding="utf-8") for path in sorted((library / package).glob("*.py"))]
        lines = [json.dumps({"text": block}) + "\n" for module in modules for block in module.split("\n\n\n")]
        (folder / "code" / f"{package}.jsonl").write_text("".join(lines), encoding="utf-8")

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(pages, vocab_size=VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


if __name__ == "__main__":
    write_corpus(sys.argv[1] if len(sys.argv) > 1 else "corpus")
