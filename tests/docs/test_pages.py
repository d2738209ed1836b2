import re

from mpstrain.api.errors import Reason
from tests.generate import generated
from tests.testbed.cache import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")]


def test_generated_files_are_current():
    stale = [name for name, text in generated().items() if (REPOSITORY / name).read_text() != text]
    assert not stale, "run `make generate`"


def test_troubleshooting_has_an_entry_for_each_reason_and_for_no_other():
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (REPOSITORY / "docs/troubleshooting.md").read_text())
    assert sorted(name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)) == sorted(Reason)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], link


def test_the_chinese_guide_has_the_same_commands_and_names():
    english, chinese = ((REPOSITORY / f"docs/production{part}.md").read_text() for part in ("", ".zh"))

    def literals(text):
        return {re.sub(r" *#.*", "", found) for found in re.findall(r"```[^`]+```|`[^`\n]+`", text)}

    assert literals(english) == literals(chinese)
