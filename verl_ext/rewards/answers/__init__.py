"""The default scorer's parts: extracting a final answer from a response, and comparing it with the ground truth.

Start at `final_answer.py`, which extracts the answer, and `equivalence.py`, which compares it.
"""
