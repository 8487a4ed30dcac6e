"""The only code that knows what earlier formats of a run folder stored. It presents that in today's terms.

Format 1 was written by commit 46d9c7e, and format 2 by 00842d6. `tests/releases/` has run folders of both. The digests
that are computed here must match what those stored, so their results must never change.
"""
