from tally.taskset import Tally

__all__ = ["Tally"]
