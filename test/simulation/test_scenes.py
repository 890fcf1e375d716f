import numpy as np
import pytest

from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration

BALL_RADIUS_METERS = 0.045


def test_shot_is_a_pure_function_of_the_stamp():
    assert np.array_equal(Clutter().shoot(1.5).image, Clutter().shoot(1.5).image)
    assert not np.array_equal(Clutter().shoot(1.5).image, Clutter().shoot(1.6).image)
    assert np.array_equal(Clutter(speed=0).shoot(1.5).image, Clutter(speed=0).shoot(9).image)


def test_back_projected_depth_of_a_ball_lies_on_its_sphere():
    shot = Clutter(["striped ball"]).shoot(2.0)
    [ball] = shot.ground_truth
    left, top, _, _ = ball.box
    mask_rows, mask_columns = np.nonzero(ball.mask)
    rows = top + mask_rows
    columns = left + mask_columns
    rays = np.linalg.inv(shot.intrinsics) @ [columns, rows, np.ones_like(rows)]
    points = (rays * shot.depth[rows, columns]).T
    assert np.linalg.norm(points - ball.center, axis=1) == pytest.approx(BALL_RADIUS_METERS, abs=2e-4)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("name", OBJECTS)
def test_demonstration_keeps_its_object_inside_the_frame(name, held):
    for shot in Demonstration(name, held, size=(160, 120)).film(3, fps=3):
        [instance] = shot.ground_truth
        x, y, width, height = instance.box
        assert 0 < x < x + width < 160
        assert 0 < y < y + height < 120


def test_clutter_shows_every_instance_including_duplicates():
    names = [*OBJECTS[:6], OBJECTS[0]]
    shot = Clutter(names, size=(240, 320)).shoot(0)
    assert [instance.name for instance in shot.ground_truth] == names
