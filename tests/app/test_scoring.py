import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrender.scoring import average_precision, wholly_right


def ball(x, y=0.0, color="red", **more):
    return {"color": color, "position": [x, y], **more}


def test_a_worked_example():
    truth = [[ball(0), ball(10)], [ball(0, color="blue")]]
    predicted = [
        [ball(0.1, confidence=0.9), ball(0.2, confidence=0.8), ball(11.5, confidence=0.6)],
        [ball(0, color="blue", confidence=0.7)],
    ]
    # Ranked: a hit, a second claim on the same object, a hit, and one that is 1.5 away.
    scores = average_precision(predicted, truth, [math.inf, 1.0, 0.05])
    assert scores[math.inf] == pytest.approx(100 * (1 + 3 / 4 + 3 / 4) / 3)
    assert scores[1.0] == pytest.approx(100 * (1 + 2 / 3) / 3)
    assert scores[0.05] == pytest.approx(100 * (1 / 3) / 3)


def test_the_nearest_object_is_chosen_even_when_it_is_taken():
    predicted = [[ball(0, confidence=1.0), ball(1, confidence=0.5)]]
    assert average_precision(predicted, [[ball(0), ball(3)]], [math.inf]) == {math.inf: 50.0}


def test_a_distance_equal_to_the_threshold_misses():
    assert average_precision([[ball(1)]], [[ball(0)]], [1.0]) == {1.0: 0.0}


def test_wrong_labels_miss_at_any_distance():
    assert average_precision([[ball(0, color="blue")]], [[ball(0)]], [math.inf]) == {math.inf: 0}
    assert not wholly_right([ball(0, color="blue")], [ball(0)], within=math.inf)
    assert not wholly_right([ball(0, sides=3)], [ball(0, sides=4)])


def test_clevr_annotations_are_compared_in_world_units():
    true = {"size": "large", "3d_coords": [1.0, 2.0, 0.7], "rotation": 10.5, "pixel_coords": [9, 9]}
    ours = {"size": "large", "position": [1.06, 2.08], "rotation": 0.3, "pixel": [200.0, 100.0]}
    assert average_precision([[ours]], [[true]], [0.125, 0.0625]) == {0.125: 100, 0.0625: 0}


def test_a_label_that_was_never_predicted_is_named():
    with pytest.raises(ValueError, match="'material'"):
        average_precision([[ball(0)]], [[ball(0, material="metal")]])


def test_wholly_right_needs_a_pairing_not_a_greedy_choice():
    assert wholly_right([ball(0.4), ball(-0.9)], [ball(0), ball(1.3)])
    assert not wholly_right([ball(0.1), ball(0.2)], [ball(0), ball(5)])
    assert not wholly_right([ball(0)], [ball(0), ball(5)])
    assert wholly_right([], [])


balls = st.builds(ball, st.floats(0, 20), st.floats(0, 20), st.sampled_from(["red", "blue"]))
scenes = st.lists(st.lists(balls, min_size=1, max_size=4, unique_by=repr), min_size=3, max_size=3)


@given(scenes, scenes)
def test_ap_is_bounded_and_full_for_the_truth(predicted, truth):
    assert all(0 <= score <= 100 for score in average_precision(predicted, truth).values())
    assert set(average_precision([scene[::-1] for scene in truth], truth).values()) == {100}
