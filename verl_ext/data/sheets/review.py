"""Runs the spreadsheet checks on the columns of a workbook or CSV file that the run uses."""

from verl_ext.data.cells import fold
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.sheets.totals import without_totals
from verl_ext.data.sheets.values import check_values
from verl_ext.data.table import Table
from verl_ext.data.truths import TIER_OF_PLACE


def reviewed(table: Table, roles: ColumnRoles, notes: dict[str, str]) -> Table:
    """Return the table without its rows of totals. Refuse values that a spreadsheet program has corrupted."""
    if not table.is_grid:
        return table
    columns, allowed = table.arrow.column_names, roles.settings.allow_values
    answers = [
        name for name in columns if name == roles.answer or (roles.searches_truth and fold(name) in TIER_OF_PLACE)
    ]
    shown, others = roles.shown, [name for name in columns if name == roles.source]
    if not {*shown, *filter(None, [roles.answer])} <= {*columns}:  # a transform makes them, from any column
        shown, others = [name for name in shown if name in columns] or columns, columns
    table = without_totals(table, shown, answers, allowed, notes)
    return check_values(table, list(dict.fromkeys(shown + answers + others)), shown, allowed)
