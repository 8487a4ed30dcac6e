"""Runs the spreadsheet checks on the columns of a workbook or CSV file that the run uses."""

from verl_ext.data.cells import normalise_name
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.sheets.totals import without_totals
from verl_ext.data.sheets.values import check_values
from verl_ext.data.table import Table
from verl_ext.data.truths import RANK_OF_PLACE


def review_sheet(table: Table, roles: ColumnRoles, notes: dict[str, str]) -> Table:
    """Return the table without its rows of totals. Refuse values that a spreadsheet program has corrupted."""
    if not table.is_grid:
        return table
    columns, allowed = table.arrow.column_names, roles.settings.allow_values
    answers = [
        name
        for name in columns
        if name == roles.answer_column or (roles.searches_truth and normalise_name(name) in RANK_OF_PLACE)
    ]
    inputs = roles.input_columns
    others = [name for name in columns if name == roles.source_column]
    if not {*inputs, *filter(None, [roles.answer_column])} <= {*columns}:
        # A transform builds the missing columns, and may read any of the others to do so.
        inputs = [name for name in inputs if name in columns] or columns
        others = columns
    table = without_totals(table, inputs, answers, allowed, notes)
    return check_values(table, list(dict.fromkeys(inputs + answers + others)), inputs, allowed)
