"""Writes workbooks without a spreadsheet library."""

import datetime
import io
import zipfile


class Xml(str):
    """A cell or row as the file has it."""


def workbook(calculation="", **sheets):
    """The least that counts as an .xlsx file."""

    def cell(value):
        if isinstance(value, Xml):
            return value
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t xml:space="preserve">{value}</t></is></c>'
        return f'<c t="d"><v>{value}</v></c>' if isinstance(value, datetime.date) else f"<c><v>{value}</v></c>"

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = f'<Relationship Id="{{0}}" Type="{office}/{{1}}" Target="{{2}}"/>'.format
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(link(name, "worksheet", f"worksheets/{name}.xml") for name in sheets)
    parts = {
        "_rels/.rels": f"<Relationships>{link('book', 'officeDocument', 'xl/workbook.xml')}</Relationships>",
        "xl/workbook.xml": f'<workbook xmlns:r="{office}"><sheets>{entries}</sheets>{calculation}</workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{links}</Relationships>",
    }
    for name, grid in sheets.items():
        rows = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in grid)
        parts[f"xl/worksheets/{name}.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    return _zipped(parts)


def open_document(**sheets):
    """The least that counts as an .ods file."""

    def cell(value):
        if isinstance(value, Xml):
            return value
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    def row(cells):
        return cells if isinstance(cells, Xml) else f"<table:table-row>{''.join(map(cell, cells))}</table:table-row>"

    tables = "".join(
        f'<table:table table:name="{name}">{"".join(map(row, grid))}</table:table>' for name, grid in sheets.items()
    )
    names = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("office", "table", "text", "calcext"))
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    return _zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f"<office:document-content {names}>{body}</office:document-content>",
        }
    )


def _zipped(parts):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return sink.getvalue()
