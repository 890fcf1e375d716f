import pytest

from insitu_ros.io.depth_pairing import MAX_BUFFERED_MESSAGES, DepthBuffer


def build_buffer(stamps):
    """Each message is its index in `stamps`."""
    buffer = DepthBuffer()
    for index, stamp in enumerate(stamps):
        buffer.add_message(index, stamp)
    return buffer


@pytest.mark.parametrize(("stamp", "expected_index"), [(9.9, None), (10.0, 0), (10.04, 1), (10.11, 2), (10.2, None)])
def test_nearest_message_within_the_maximum_stamp_difference_is_selected(stamp, expected_index):
    assert build_buffer([10.0, 10.033, 10.066]).find_nearest(stamp) == expected_index


def test_newest_message_wins_when_all_stamps_are_zero():
    assert build_buffer([0.0, 0.0, 0.0]).find_nearest(0.0) == 2


def test_empty_buffer_has_no_message_and_no_stamp():
    assert DepthBuffer().find_nearest(1.0) is None
    assert DepthBuffer().newest_stamp is None


def test_full_buffer_drops_its_oldest_message():
    buffer = build_buffer(range(MAX_BUFFERED_MESSAGES + 1))
    assert buffer.find_nearest(0) is None
    assert buffer.find_nearest(1) == 1
    assert buffer.newest_stamp == MAX_BUFFERED_MESSAGES
