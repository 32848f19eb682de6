"""An MkDocs hook that brings the README and the changelog into the site, although they lie outside docs/."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}


def on_files(files, config):
    for page, source in PAGES.items():
        text = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md").replace("](../README.md", "](index.md")
