"""Reads Markdown pages: their code blocks, headings and links."""

import re
from dataclasses import dataclass

from harness import ROOT

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    language: str
    code: str
    output: str = ""
    """What the page says that it prints."""


def prose(page):
    return FENCED.sub("", page.read_text())


def task(page):
    """The blocks of the whole README, or of another page up to its second section."""
    text = page.read_text()
    if page != ROOT / "README.md":
        text = "\n## ".join(text.split("\n## ")[:2])
    indented = re.search(r"\n\n {4}\S.*", FENCED.sub("", text))
    assert not indented, f"{page.name}: fence this, so that it is run: {indented[0]}"
    blocks = []
    for language, code in FENCED.findall(text):
        if language == "text":
            assert blocks and not blocks[-1].output, f"nothing prints this: {code}"
            blocks[-1].output = code
        else:
            assert language in ("sh", "python"), f"this cannot be run: {code}"
            blocks.append(Block(language, code))
    return blocks


def command_in(line):
    """A line of a shell block, without its comment."""
    return re.sub(r"(^|\s)# .*", "", line).strip()


def commands(page):
    shell = (block for block in task(page) if block.language == "sh")
    lines = (line for block in shell for line in block.code.splitlines())
    return [command for line in lines if (command := command_in(line))]


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken
