"""The default scorer's parts: extracting a final answer from a response, and comparing it with the ground truth.

Start at `final_answer.py`, which extracts the answer, and `equivalence.py`, which compares it.

Throughout, the *truth* is the ground truth. A *hedge* is an answer that offers alternatives, such as "41 or 42", and
it matches neither of them.
"""
