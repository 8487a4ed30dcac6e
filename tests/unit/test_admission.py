from verl_ext.buffer.admission import Admission


def after_a_batch_that_kept_one_in_ten():
    admission = Admission(cursor=0, quota=8, cap=None, end=None, group_capacity=12, filtering=True)
    while not admission.decided:
        admission.launch()
        admission.record(draw := min(admission.running), draw % 10 == 9)
        list(admission.advance())
    admission.next_batch(carry_over=False)
    return admission


def test_a_batch_begins_with_what_the_engines_hold_and_its_own_results_size_the_rest():
    launched = {}
    for one_in in (2, 12):
        admission = after_a_batch_that_kept_one_in_ten()
        first = admission.launch()
        assert first == range(80, 92)
        for draw in first:
            admission.record(draw, draw % one_in == 0)
        launched[one_in] = len(admission.launch())
    assert launched[2] < 12 < 60 < launched[12]
