import numpy as np

from verl_ext.core.columns import PerPosition, Ragged
from verl_ext.core.episode import Segment
from verl_ext.rollout.saved_answers import SavedAnswer, decode_answers, encode_answers


def test_answers_come_back_with_every_kind_of_column():
    columns = {
        "mask": Ragged.of([np.array([4, 7], np.int32), np.array([5], np.int32)]),
        "experts/chosen": PerPosition.ending_with(2, np.arange(12, dtype=np.uint16).reshape(3, 2, 2)),
    }
    (segment := Segment()).add_sampled([7, 5], [-0.25, -1.5], version=3, columns=columns)
    file = encode_answers({2**62: {"first": SavedAnswer(segment, "stop", turns_asked=2), "second": SavedAnswer()}})
    first, second = (decode_answers(file)[2**62][name] for name in ("first", "second"))
    assert (first.segment.tokens, first.segment.versions) == ([7, 5], [3, 3])
    assert (first.finish_reason, first.turns_asked, second) == ("stop", 2, SavedAnswer())
    assert first.segment.columns["rollout_log_probs"].tolist() == [-0.25, -1.5]
    for name, column in columns.items():
        found = first.segment.columns[name]
        assert type(found) is type(column) and found.values.dtype == column.values.dtype
        assert np.array_equal(found.values, column.values) and np.array_equal(found.lengths, column.lengths)
    assert encode_answers(decode_answers(file)) == file
