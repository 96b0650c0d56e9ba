"""The docs' reference tables are complete, and their links resolve."""

import re

import pytest

from swishpress import Code, Options
from swishpress.jobs.settings import Settings
from tests.helpers.documentation import DOC_PAGES, REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("page_name", "names"),
    [
        ("options.md", Options.model_fields),
        ("operations.md", [f"SWISHPRESS_{name.upper()}" for name in Settings.model_fields]),
        ("http.md", list(Code)),
    ],
)
def test_reference_page_lists_every_name(page_name, names):
    text = (REPOSITORY_ROOT / "docs" / page_name).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_relative_links_point_to_existing_files():
    links = [(page, link) for page in DOC_PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
