"""Tables and code that display themselves: through Rich in a terminal, and as Markdown anywhere else."""

import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.syntax
import rich.table
import rich.text

_NUMBER = re.compile(r"[-+]?[\d,.]+(e[-+]\d+)? ?(%|x|\*|[KMG]B|ms)?|-|nan")
_STYLES = {"ok": "green", "WRONG": "bold red"}


class Displayable:
    def markdown(self) -> str:
        raise NotImplementedError

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # A notebook stores this beside the Markdown.


@dataclass(frozen=True, repr=False)
class Table(Displayable):
    """Cells may be text, numbers or None. Columns of numbers are aligned on the right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    note: str = ""

    def markdown(self) -> str:
        rules = ["--:" if numeric else ":--" for numeric in self._numeric()]
        lines = [[column.replace("\n", " ") for column in self.columns], rules, *self._cells()]
        grid = "\n".join("| " + " | ".join(_escape(cell) for cell in line) + " |" for line in lines)
        return "\n\n".join(filter(None, [self.title and f"**{self.title}**", grid, _escape(self.note)]))

    def __rich__(self) -> rich.console.Group:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for column, numeric in zip(self.columns, self._numeric(), strict=True):
            table.add_column(column, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
        for row in self._cells():
            table.add_row(*(rich.text.Text(cell.strip("`"), _STYLES.get(cell.partition(" ")[0], "")) for cell in row))
        title, note = rich.text.Text(self.title, "bold"), rich.text.Text(self.note, "dim")
        return rich.console.Group(*([title] if title else []), table, *([note] if note else []), "")

    def _cells(self) -> list[list[str]]:
        return [[_format(value) for value in row] for row in self.rows]

    def _numeric(self) -> list[bool]:
        cells = self._cells()
        return [all(_NUMBER.fullmatch(row[i] or "-") for row in cells) for i in range(len(self.columns))]


@dataclass(frozen=True, repr=False)
class Code(Displayable):
    text: str
    language: str = "cpp"
    title: str = ""

    def markdown(self) -> str:
        return (f"**{self.title}**\n\n" if self.title else "") + f"```{self.language}\n{self.text.rstrip()}\n```"

    def __rich__(self) -> rich.console.Group:
        code = rich.syntax.Syntax(self.text.rstrip(), self.language, theme="ansi_dark", word_wrap=True)
        return rich.console.Group(rich.text.Text(self.title, "bold"), code, "")


@dataclass(frozen=True, repr=False)
class Note(Displayable):
    """A sentence or two, with `code` in backticks."""

    text: str

    def markdown(self) -> str:
        return self.text


def _format(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, numbers.Real):
        x = float(value)
        return f"{x:,.0f}" if isinstance(value, numbers.Integral) or abs(x) >= 99.95 else f"{x:#.3g}"
    return str(value)


def _escape(text: str) -> str:
    """Keep Markdown's own characters literal, except inside backticks."""
    pieces = text.replace("|", "\\|").split("`")
    return "`".join(piece if i % 2 else re.sub(r"([*$<])", r"\\\1", piece) for i, piece in enumerate(pieces))
