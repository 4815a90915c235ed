"""Follows a guide in docs/ as its reader would: runs its commands, makes its edits and compares the output it shows."""

import contextlib
import io
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from examples.demo_corpus import write_corpus
from samestep.cli import main

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(?:<!-- edit (\S+) -->\n)?```(console|diff)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Launch(NamedTuple):
    """A torchrun command, with the output that the guide shows for it."""

    ranks: int
    script: Path
    arguments: list
    shown: list


def follow(page):
    """Goes through the page in the working folder, and leaves each torchrun command to the caller."""
    for edited, language, block in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if language == "diff":
            edit(Path(edited), block.splitlines())
            continue
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, *shown = entry.splitlines()
            match shlex.split(re.sub(r"\$\(cat (\S+)\)", lambda cat: (ROOT / cat[1]).read_text(), command)):
                case ["torchrun", "--nproc-per-node", ranks, script, *arguments]:
                    yield Launch(int(ranks), ROOT / script, arguments, shown)
                case ["python", "examples/demo_corpus.py"]:
                    write_corpus("corpus")
                case ["cp", source, target]:
                    shutil.copy(ROOT / source if source.startswith("configs/") else source, target)
                case ["samestep", *words]:
                    status, output = samestep(words)
                    assert_shown(shown, output)
                    assert status == shown[0].startswith(f"samestep {words[0]}:"), output
                case _:
                    raise AssertionError(f"the tests cannot run {command!r}")


def samestep(words):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main(words), output.getvalue()


def edit(path, lines):
    before, after = ("".join(f"{line[1:]}\n" for line in lines if line[0] != sign) for sign in "+-")
    assert path.read_text().count(before) == 1, before
    path.write_text(path.read_text().replace(before, after))


def assert_shown(shown, output):
    """The shown lines are in the output, in their order. Three dots stand for any text."""
    rest = iter(output.splitlines())
    for line in shown:
        if line not in ("", "..."):
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert any(re.fullmatch(pattern, printed) for printed in rest), f"{line!r} is not in:\n{output}"
