"""The pages of the manual, taken apart into commands, Python examples and links."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")))
_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return _BLOCK.sub("", text_of(page))


def blocks(page, *languages):
    return [match["code"] for match in _BLOCK.finditer(text_of(page)) if match["language"] in languages]


def commands(page):
    """The words of each shell command on a page, in order."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    return [words for words in (shlex.split(line, comments=True) for line in lines) if words]


def training_flags(page, script):
    """For each command that runs this script under the patches, its flags after `$ARGS`."""
    return [words[words.index("$ARGS") + 1 :] for words in commands(page) if script in words and "patches" in words]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", prose_of(page))


def anchors(page):
    """The anchors of a page's headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def on_loopback(torchrun_words):
    """The arguments for Python that run a torchrun command with its ranks talking over loopback only."""
    rendezvous = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return ["-m", "torch.distributed.run", *rendezvous, *torchrun_words[1:]]
