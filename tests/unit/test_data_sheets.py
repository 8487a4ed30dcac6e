"""Totals, errors, dates and rounded numbers in workbooks and in what they export."""

import datetime
import re

import pytest

from tests.data_files import OWN_REWARD, loader, pairs, write
from tests.workbooks import Xml, open_document, workbook
from verl_ext.core.errors import UserError

HEADER = ("question", "answer")
SUMS = [("1+1?", "2"), ("2+3?", "5"), ("4+5?", "9")]
WRITERS = {
    "a.csv": lambda grid: "\n".join(",".join(f'"{cell}"' for cell in row) for row in grid),
    "a.tsv": lambda grid: "\n".join(map("\t".join, grid)),
    "a.xlsx": lambda grid: workbook(rows=grid),
    "a.ods": lambda grid: open_document(rows=grid),
}


@pytest.fixture
def load(tmp_path):
    return loader(tmp_path)


@pytest.fixture
def sheet(load):
    return lambda *rows, name="a.csv", header=HEADER, **data: load(WRITERS[name]([header, *rows]), name, **data)


@pytest.mark.parametrize("name", WRITERS)
def test_a_row_of_totals_is_skipped_and_may_be_meant(sheet, name):
    data = sheet(*SUMS, ("Total", "16"), name=name)
    assert pairs(data.train) == SUMS and data.train.fingerprint == sheet(*SUMS).train.fingerprint
    assert any("5: skipped rows of totals" in note for note in data.notes)
    assert pairs(sheet(*SUMS, ("Total", "16"), name=name, allow_values=["totals"]).train)[-1] == ("Total", "16")


@pytest.mark.parametrize(
    "rows",
    [
        [*SUMS[:2], ("Subtotal", "7"), SUMS[2], ("Sub-total", "9"), ("GRAND TOTAL:", "16.00")],
        [*SUMS, ("Summe", "16,0 €")],
        [*SUMS, ("Total (3 rows)", "3")],
    ],
)
def test_subtotals_counts_and_other_spellings(sheet, rows):
    assert pairs(sheet(*rows).train) == SUMS


def test_labels_in_another_column(sheet):
    rows = [("easy", *SUMS[0]), ("easy", *SUMS[1]), ("easy Total", "", "7"), ("sum", *SUMS[2]), ("Total", "", "16")]
    assert pairs(sheet(*rows, header=("topic", *HEADER)).train) == SUMS


@pytest.mark.parametrize("row", [("Total", "17"), ("Total", ""), ("Average", "5.33"), ("Total for May", "16")])
def test_a_doubtful_total_is_refused(sheet, row):
    with pytest.raises(UserError, match=rf"line 5: 'question' holds '{row[0]}'.*data.allow_values=\[totals\]"):
        sheet(*SUMS, row)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        *((error, "errors") for error in ("#DIV/0!", "#N/A", "#NAME?", "#REF!", "Err:502", "########", "#¡VALOR!")),
        *((date, "dates") for date in ("02-Jan", "Jan-02", "2-Jan", "04. Mrz", "1/2/2025", "3:04", "03:04:00 AM")),
        *((number, "rounded") for number in ("1.23457E+15", "1,23457E+11", "1.2E+15", "1.23456789012346E+018")),
    ],
)
def test_a_spoilt_truth_is_refused_unless_meant(sheet, value, kind):
    message = rf"a\.csv, line 3: 'answer' holds .*{re.escape(value)}.*data\.allow_values=\[{kind}\]"
    with pytest.raises(UserError, match=message):
        sheet(SUMS[0], ("Work it out.", value), *SUMS[1:])
    assert pairs(sheet(SUMS[0], ("q", value), allow_values=[kind]).train)[1] == ("q", value)


def test_a_point_for_thousands_among_decimal_commas(sheet):
    rows = ("1,5 + 1?", "2,5"), ("1000 + 250?", "1.250")
    with pytest.raises(UserError, match=r"line 3: 'answer' holds the number 1\.250 among decimal commas"):
        sheet(*rows)
    assert len(sheet(*rows, allow_values=["separators"]).train) == 2
    assert len(sheet(*rows, ("1 / 2?", "0.5")).train) == 3


def test_every_column_that_is_used_is_looked_at(sheet, tmp_path):
    header = (*HEADER, "hint")
    with pytest.raises(UserError, match="line 2: 'question' holds the spreadsheet error #VALUE!"):
        sheet(("#VALUE!", "1"))
    assert len(sheet(("q", "1", "#N/A"), header=header).train) == 1
    code = write(tmp_path / "t.py", "def transform(row):\n    return {'problem': row['hint'], 'answer': '1'}\n")
    for options in [{"prompt_template": "{prompt} {hint}"}, {"system_key": "hint"}, {"transform": {"path": str(code)}}]:
        with pytest.raises(UserError, match="line 2: 'hint' holds the spreadsheet error #N/A"):
            sheet(("q", "1", "#N/A"), header=header, **options)


def test_fractions_that_all_became_dates(sheet):
    with pytest.raises(UserError, match=r"line 2: 'answer' holds the date or time 02-Jan.* 1 more row"):
        sheet(("What is 1/4 + 1/4?", "02-Jan"), ("Simplify 6/8.", "04-Mar"))


@pytest.mark.parametrize(
    "rows",
    [
        [("Christmas?", "25-Dec"), ("3 days after 12/25?", "28-Dec"), ("Bastille Day?", "July 14")],
        [("Moon landing?", "1969-07-20"), ("Capital of Peru?", "Lima"), ("Largest ocean?", "Pacific")],
        [*SUMS, ("When is Christmas?", "25-Dec"), ("It leaves at 2:30. Add 35 minutes.", "3:05"), ("6:20?", "3:10")],
        [("Avogadro?", "6.022E+23"), ("g?", "9.81"), ("10^15?", "1e15")],
        [("Total", "Gesamt"), ("What does #N/A mean?", "#1"), ("Tag?", "#ai")],
        [(f"Sum of one and {word}", str(n)) for n, word in enumerate(("zero", "one", "two"), 1)],
        [*SUMS, ("Find the total", "4")],
    ],
)
def test_data_that_only_looks_spoilt_trains(sheet, rows):
    assert pairs(sheet(*rows).train) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_other_formats_are_taken_at_their_word(load, name):
    rows = [*SUMS, ("=1/0?", "#DIV/0!"), ("q", "02-Jan"), ("Total", "16")]
    assert pairs(load([dict(zip(HEADER, row, strict=True)) for row in rows], name).train) == rows


def test_date_cells_and_long_numbers(sheet):
    days = [("Moon landing?", datetime.date(1969, 7, 20)), ("Fall of the Wall?", datetime.date(1989, 11, 9))]
    assert [truth for _, truth in pairs(sheet(*days, name="a.xlsx").train)] == ["1969-07-20", "1989-11-09"]
    with pytest.raises(UserError, match="row 3: 'answer' holds the date or time 2025-01-02"):
        sheet(("Peru?", "Lima"), ("Half?", datetime.date(2025, 1, 2)), name="a.xlsx")
    with pytest.raises(UserError, match="row 3: 'answer' holds the rounded number 1234567890123460000"):
        sheet(("q", 10**20), ("r", 1234567890123456789), name="a.xlsx")


XLSX_ERROR = Xml('<c t="e"><f>1/0</f><v>#DIV/0!</v></c>')
ODS_ERROR = Xml(
    '<table:table-cell table:formula="of:=1/0" office:value-type="string" office:string-value="" '
    'calcext:value-type="error"><text:p>#DIV/0!</text:p></table:table-cell>'
)


@pytest.mark.parametrize(("name", "error"), [("a.xlsx", XLSX_ERROR), ("a.ods", ODS_ERROR)])
def test_error_cells(sheet, name, error):
    for row, column in [(("q", error), "answer"), ((error, error), "question")]:
        with pytest.raises(UserError, match=f"row 3: '{column}' holds the spreadsheet error #DIV/0!"):
            sheet(SUMS[0], row, name=name, reward=OWN_REWARD)
    assert pairs(sheet(("q", error), name=name, allow_values=["errors"]).train) == [("q", "#DIV/0!")]


def test_an_error_is_placed_past_other_sheets_and_repeated_rows(load):
    gap = Xml('<table:table-row table:number-rows-repeated="3"><table:table-cell/></table:table-row>')
    with pytest.raises(UserError, match="row 6: 'answer' holds the spreadsheet error"):
        load(open_document(about=[["x"], [ODS_ERROR]], rows=[HEADER, SUMS[0], gap, ["q", ODS_ERROR]]), "a.ods")
    assert len(load(workbook(about=[["x"], [XLSX_ERROR]], rows=[HEADER, *SUMS]), "a.xlsx").train) == 3


def test_formulas_without_a_result(load, sheet):
    zero, pending = Xml("<c><f>1-1</f><v>0</v></c>"), '<calcPr fullCalcOnLoad="1"/>'
    for name, content in [
        ("a.xlsx", workbook(rows=[HEADER, ["q", Xml("<c><f>1-1</f><v/></c>")]])),
        ("a.xlsx", workbook(pending, rows=[HEADER, ["q", zero]])),
        ("a.ods", open_document(rows=[HEADER, ["q", Xml('<table:table-cell table:formula="of:=1-1"/>')]])),
    ]:
        with pytest.raises(UserError, match="row 2: 'answer' holds the formula =1-1 without its result"):
            load(content, name)
    assert pairs(sheet(("q", zero), name="a.xlsx").train) == [("q", "0")]
    assert pairs(sheet(*SUMS, ("Total", Xml("<c><f>SUM(B2:B4)</f></c>")), name="a.xlsx").train) == SUMS


def test_repeated_headers_and_titles(load):
    page = "Sums,May\n\n{}\n1+1?,2\n"
    data = load(page.format("question,answer") + page.format(" Question ,ANSWER,"))
    assert pairs(data.train) == [SUMS[0]] * 2
    with pytest.raises(UserError, match="line 3: the header comes again, in another order"):
        load("question,answer\n1+1?,2\nanswer,question\n5,2+3?\n")
