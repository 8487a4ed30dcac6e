"""What spreadsheet programs do to data, in workbooks and in the CSV and TSV files that they export."""
