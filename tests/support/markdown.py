"""Parses the Markdown tables that commands and benchmark scripts print."""

from itertools import groupby


def parse_tables(text):
    """Return each table in `text` as a list of rows, where a row is a dict of cells by heading."""
    tables = []
    for is_table, lines in groupby(text.splitlines(), key=lambda line: line.startswith("|")):
        if is_table:
            headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
            tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return tables
