"""Named columns and `ModelInput`, from a turn to the learner's prefix tree."""

import json

import numpy as np
import pytest

from tests.samples import sample
from verl_ext.core.columns import Ragged
from verl_ext.core.episode import Episode, Segment, Turn
from verl_ext.core.errors import RunError
from verl_ext.core.images import Image
from verl_ext.core.model_input import Item, ModelInput
from verl_ext.environments.replay import _input_record, _recorded_input
from verl_ext.kernels.prefix_tree import PrefixTree
from verl_ext.learner.packing import micro_batch_splitter

CAT, DOG = Item((9, 9, 9), Image.of(b"cat")), Item((9, 9, 9), Image.of(b"dog"))


def rows_of(column):
    return [row.tolist() for row in np.split(column.values, column.offsets[1:-1])] if len(column) else []


def answered(observed, tokens, parent=None):
    """A turn whose ragged column repeats each token as often as its value, and whose flat one has it twice."""
    turn = Turn(observed, seed=0, parent=parent)
    columns = {"repeats": Ragged.of([np.full(token, token) for token in tokens]), "pair": np.array([tokens, tokens]).T}
    turn.answer.add_sampled(tokens, [-1.0] * len(tokens), 0, columns)
    return turn


@pytest.mark.parametrize(
    "rows", [slice(1, 3), slice(2, None), slice(2, 2), slice(None, None, 2), np.array([3, 1, 0, 3])]
)
def test_ragged_rows_are_selected_as_a_lists_would_be(rows):
    lists = [[4, 7], [], [1, 2, 3], [5]]
    column = Ragged.of([np.array(row, np.int32) for row in lists])
    assert rows_of(column[rows]) == [lists[index] for index in np.arange(4)[rows]]


def test_each_segment_gets_the_rows_of_its_own_sampled_tokens():
    episode, first = Episode(), answered(ModelInput([5, 6]), [1, 0, 2])
    for turn in (first, answered(ModelInput([8]), [4]), answered(ModelInput([7]), [3], first)):
        episode.add(turn)
    sequences = sample(0, 0, 1.0, *episode.segments).sequences
    assert [sequence.targets.tolist() for sequence in sequences] == [[1, 0, 2, 3], [4]]
    for sequence in sequences:
        assert rows_of(sequence.columns["repeats"]) == [[token] * token for token in sequence.targets]
        assert sequence.columns["pair"].tolist() == [[token, token] for token in sequence.targets]


def test_columns_that_do_not_fit_their_tokens_are_refused():
    with pytest.raises(ValueError, match="'rank' has 1 rows for 2"):
        Segment().add_sampled([5, 6], [-1.0, -1.0], 0, {"rank": np.zeros(1)})
    with pytest.raises(ValueError, match="same columns"):
        answered(ModelInput([5]), [1]).answer.add_sampled([2], [-1.0], 0)


def test_a_turn_joins_a_segment_only_if_their_items_are_the_same():
    episode = Episode()
    assert episode.add(answered(ModelInput([5], CAT), [1])) == 0
    assert episode.add(answered(ModelInput([5], DOG, [1, 6]), [2])) == 1
    assert episode.add(answered(ModelInput([5, 9, 9, 9, 1, 6]), [2])) == 2
    assert episode.add(answered(ModelInput([5], CAT, [1], DOG), [2])) == 0
    assert episode.segments[0].input == ModelInput([5], CAT, [1], DOG, [2])


def test_the_prefix_tree_shares_nothing_from_where_digests_differ():
    def sequence(item):
        (episode := Episode()).add(answered(ModelInput([5, 6], item, [7]), [1, 2]))
        return sample(0, 0, 1.0, *episode.segments).sequences[0]

    for other, nodes in ((CAT, 7), (DOG, 2 + 5 + 5), ([9, 9, 9], 2 + 5 + 5)):
        pair = [sequence(CAT), sequence(other)]
        assert pair[0].inputs.tolist() == pair[1].inputs.tolist()
        assert (
            len(PrefixTree(pair).tokens) == micro_batch_splitter([[one] for one in pair], None, True)(100)[1] == nodes
        )
        assert PrefixTree(pair).tokens.max() == 9  # the model is still given the placeholders


def test_an_item_is_never_cut_and_survives_an_episode_record():
    observed = ModelInput([5], CAT, DOG, [6, 7])
    assert observed.chunks(4) == [DOG, [6, 7]]
    with pytest.raises(ValueError, match=f"inside the item {CAT.image.digest}"):
        observed.chunks(2)
    recorded = json.loads(json.dumps(_input_record(observed)))
    replayed = _recorded_input(recorded, observed.images)
    assert replayed == observed and [image.data for image in replayed.images.values()] == [b"cat", b"dog"]
    with pytest.raises(RunError, match=f"episodes/images/{DOG.image.digest} is missing"):
        _recorded_input(recorded, {CAT.image.digest: CAT.image})
    assert _input_record(ModelInput([5, 6])) == [5, 6]  # as earlier releases wrote it
