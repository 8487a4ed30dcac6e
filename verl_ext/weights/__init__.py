"""Getting each version of the weights from the learners to the engines. Start at `channel.py`."""
