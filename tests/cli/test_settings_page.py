"""docs/settings.md ends with tables made from the declaration. Run this module to rewrite them."""

from harness.commands import ROOT
from inkmill.cli.flags import SECTIONS, flag, shown_default

PAGE = ROOT / "docs/settings.md"


def current_page():
    lines = [PAGE.read_text().partition("\n## ")[0].rstrip()]
    for section in SECTIONS:
        lines += ["", f"## {section.__doc__}", "", "| flag | default | meaning |", "| --- | --- | --- |"]
        for name, field in section.model_fields.items():
            meaning, _, described = field.description.partition(" Default: ")
            default = (
                shown_default(field) or described.rstrip(".") or ("off" if field.default is False else "")
            )
            lines.append(f"| `{flag(name)}` | {default} | {meaning.replace('*', '&ast;')} |")
    return "\n".join(lines) + "\n"


def test_the_settings_page_lists_every_setting_as_it_is_declared():
    assert PAGE.read_text() == current_page(), f"Run `python -m {__name__}`."


if __name__ == "__main__":
    PAGE.write_text(current_page())
