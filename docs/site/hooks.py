"""Has MkDocs show the pages as they read in the repository.

Each file or folder outside docs/ that a page links to, such as an example, becomes a page under repository/.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent.parent
ROOT = DOCS.parent
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)([^)#]+)", re.DOTALL)
IMAGES = (".png", ".svg")


def on_config(config):
    config.mdx_configs["toc"]["slugify"] = github_anchor


def github_anchor(heading, separator):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", separator)


def on_files(files, config):
    pending = [Path(page.abs_src_path) for page in files.documentation_pages()]
    while pending:
        page = pending.pop()
        for match in CODE_OR_LINK.finditer(markdown_of(page)):
            path = match[1] and (page.parent / match[1]).resolve()
            if path and path.exists() and path.is_relative_to(ROOT) and place_of(path) not in files.src_uris:
                if path.suffix in IMAGES:
                    files.append(File.generated(config, place_of(path), abs_src_path=str(path)))
                else:
                    text = relinked(markdown_of(path), path)
                    files.append(File.generated(config, place_of(path), content=text))
                    pending.append(path)


def on_page_markdown(markdown, page, **_):
    if not page.file.generated_by:
        markdown = relinked(markdown, Path(page.file.abs_src_path))
    # GitHub needs a bar escaped within a table's code, where Python-Markdown would show the backslash.
    return re.sub(r"(?m)^\|.*", lambda row: re.sub(r"`[^`]*`", unescaped, row[0]), markdown)


def unescaped(code):
    return code[0].replace("\\|", "|")


def place_of(path):
    """Within the site's sources."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}{'' if path.suffix in IMAGES else '.md'}"


def markdown_of(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "__")))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    return f"{title}```{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}```\n"


def relinked(markdown, source):
    """A link that leads nowhere is left for MkDocs to report."""

    def moved(match):
        path = match[1] and (source.parent / match[1]).resolve()
        if not (path and path.exists() and path.is_relative_to(ROOT)):
            return match[0]
        return "](" + os.path.relpath(place_of(path), os.path.dirname(place_of(source)) or ".")

    return CODE_OR_LINK.sub(moved, markdown)
