"""From the user's data to tokenised tasks. Start reading at `stream.open_data`.

`sources/` opens files, objects, hub data sets and generators, and `readers/` parses the file formats. `rows.py` joins
the sources and checks them, `selection.py` holds out validation rows, `order.py` says which row a draw takes, and
`tasks.py` turns that row into a `Task`.
"""
