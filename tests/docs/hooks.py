"""Gives MkDocs a page for each file or folder of the checkout that the manual links to, such as a source file."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

REPOSITORY = Path(__file__).resolve().parents[2]
DOCS = REPOSITORY / "docs"
_LINK = re.compile(r"(?<=\]\()[^)#]+")
_LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml", ".xml": "xml", ".json": "json"}
# This maps the address of each page that is made here to what it shows.
_shown = {}


def on_files(files, config):
    _shown.clear()
    waiting = [DOCS / page.src_uri for page in files.documentation_pages()]
    while waiting:
        page = waiting.pop()
        for target in ((_folder(page) / link).resolve() for link in _LINK.findall(_text(page))):
            # A link that leads nowhere is left for MkDocs to report.
            if target.exists() and not _is_served(target) and _address(target) not in _shown:
                _shown[_address(target)] = target
                files.append(File.generated(config, _address(target), content=_text(target)))
                waiting += [target] if target.is_dir() or target.suffix == ".md" else []
    return files


def on_page_markdown(markdown, page, **_):
    source = _shown.get(page.file.src_uri, DOCS / page.file.src_uri)
    if source.is_file() and source.suffix != ".md":
        return markdown
    here = Path(page.file.src_uri).parent
    return _LINK.sub(lambda link: os.path.relpath(_address((_folder(source) / link[0]).resolve()), here), markdown)


def _is_served(path):
    return path.is_relative_to(DOCS) and path.suffix in (".md", ".png", ".gif")


def _address(path):
    if _is_served(path):
        return str(path.relative_to(DOCS))
    return f"checkout/{path.relative_to(REPOSITORY)}".removesuffix(".md") + ".md"


def _folder(path):
    return path if path.is_dir() else path.parent


def _text(path):
    if path.suffix == ".md":
        return path.read_text()
    title = f"# `{path.relative_to(REPOSITORY)}`\n\n"
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if entry.name[0] not in "._")
        return title + "".join(f"- [{name}]({name})\n" for name in names)
    return f"{title}````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"
