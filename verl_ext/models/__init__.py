"""Loading and checking transformers models, and what their architecture allows. Start at `loading.py`."""
