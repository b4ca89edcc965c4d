"""The manual leaves nothing out, and names only what exists."""

import re
from itertools import pairwise

import pytest

from lorakeet.cli import main
from lorakeet.clients.gateway.routes import ROUTES
from tests.support.reader import GUIDES, PAGES, README, ROOT

DOCS = ROOT / "docs"


def anchor_of(heading):
    """As GitHub makes it: in lower case, without punctuation, and with hyphens for spaces."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", [*PAGES, *GUIDES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [anchor_of(heading) for heading in headings]


def test_every_public_field_and_rpc_has_a_comment():
    """docs/api.md promises this. Only an enum's unspecified value may go without one."""
    lines = [line.strip() for line in (ROOT / "protos/inference.proto").read_text().splitlines()]
    for line_above, line in pairwise(lines):
        is_field = re.search(r" = [1-9]\d*;$", line)
        if is_field or line.startswith("rpc "):
            assert line_above.startswith("//"), line


def test_the_readme_lists_every_page():
    for page in [*PAGES[1:], *GUIDES]:
        assert f"]({page.relative_to(ROOT)})" in README.read_text()


def test_every_command_and_every_flag_of_a_server_has_one_row():
    rows = "\n".join(re.findall(r"^\| (`.*?) \|", (DOCS / "commands.md").read_text(), re.M))
    flags = [option.opts[0] for option in main.commands["serve"].params if not option.hidden and option.expose_value]
    commands = [f"lorakeet {name}" for name in main.commands]
    assert sorted(re.findall(r"`(.*?)`", rows)) == sorted([*flags, *commands])


def test_every_route_is_listed():
    listed = set(re.findall(r"`(?:GET |POST )?(/\S+)`", (DOCS / "gateway.md").read_text()))
    served = {re.sub(r"\{.*\}", "NAME", route.path) for route in ROUTES}
    assert served - {"/v1/responses/NAME"} <= listed  # That one only says that no response is stored.


def test_the_guide_to_errors_quotes_real_messages():
    folders = ("src/lorakeet", "scheduler", "executor", "clients")
    source = "".join(file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    quotes = re.findall(r"^\| `+(.*?)`+ \|", (DOCS / "guides/errors.md").read_text(), re.M)
    assert len(quotes) > 15
    assert [quote for quote in quotes if quote not in source] == []
