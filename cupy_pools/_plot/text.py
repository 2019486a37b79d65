"""Users' names as text that a figure shows literally."""

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


def plain(text: str, longest: int) -> str:
    """Escape what cannot be printed or has no glyph, and leave out the middle of long text."""
    fonts = [
        font_manager.get_font(
            font_manager.findfont(font_manager.FontProperties(family=[family]))
        )
        for family in font_manager.FontProperties().get_family()
    ]

    def show(letter: str) -> str:
        if letter.isprintable() and any(font.get_char_index(ord(letter)) for font in fonts):
            return letter
        return letter.encode("unicode_escape").decode()

    letters = [show(letter) for letter in text]
    if sum(map(len, letters)) <= longest:
        return "".join(letters)
    head, tail = _within(letters, longest // 2 - 1), _within(letters[::-1], longest // 2 - 1)
    return "".join([*head, "...", *reversed(tail)])


def _within(letters: list[str], room: int) -> list[str]:
    """Return the first letters that fit, and at least one."""
    kept = letters[:room]
    while len(kept) > 1 and sum(map(len, kept)) > room:
        kept.pop()
    return kept


def make_literal(figure: Figure) -> None:
    """Keep `$` and TeX from meaning anything, whatever the user's settings."""
    for text in figure.findobj(Text):
        text.set_usetex(False)
        text.set_parse_math(False)
