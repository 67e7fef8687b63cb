"""The shipped model, on towns and on real maps that it has not seen."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from common.errors import InputError
from common.pixels import psnr
from data.made_up.streets import LINE, PEDESTRIAN, ROAD, SIDEWALK, VEHICLE
from data.made_up.town_camera import TownCamera
from data.made_up.towns import make_town
from models.gvs.paths import poses_at
from pipelines import gvs


@pytest.fixture(scope="module")
def model():
    return gvs.load()


@pytest.mark.ci
def test_it_sees_new_towns_from_the_side_better_than_the_unmoved_photo_does(model):
    step = np.array([0.54, 0, 0])
    gains, wrong, wrong_unmoved = [], 0, 0
    for index in range(8):
        camera = TownCamera(make_town(f"unseen {index}"), sideways=False)
        labels, moved_labels = (camera.depth_and_labels(at, (128, 128))[1] for at in (0 * step, step))
        photos = [camera.photograph(at, (128, 128), weather=index % 4) for at in (0 * step, step)]
        views = model.render(labels, photos[0], path=poses_at(torch.tensor(step[None]).float()))
        unmoved, target = (torch.from_numpy(photo).permute(2, 0, 1) / 255 for photo in photos)
        gains.append(psnr(views.photos[0], target) - psnr(unmoved, target))
        wrong += (views.labels[0].numpy() != moved_labels).sum()
        wrong_unmoved += (labels != moved_labels).sum()
    assert np.mean(gains) > 2 and wrong < wrong_unmoved / 2


def test_on_real_carla_maps_near_traffic_is_as_far_as_the_road_that_it_stands_on(model, outside_data):
    ratios = {}
    for path in sorted((outside_data("street") / "carla_gvs_maps").iterdir()):
        labels = np.array(Image.open(path))
        disparity = model.render(labels, path=poses_at(torch.zeros(1, 3)), size=labels.shape).inverse_depth[0].numpy()
        things, count = ndimage.label(np.isin(labels, [VEHICLE, PEDESTRIAN]), np.ones((3, 3)))
        for thing in range(1, count + 1):
            rows, columns = (things == thing).nonzero()
            base = min(rows.max() + 1, 255)
            if base >= 174 and len(rows) > 500:  # within 5 m
                road = disparity[base][np.isin(labels[base], [ROAD, LINE, SIDEWALK])]
                ratios[path.stem, thing] = np.median(disparity[rows, columns]) / np.median(road)
    assert len(ratios) == 8 and all(abs(ratio - 1) <= 0.2 for ratio in ratios.values())


def test_an_array_without_any_class_is_refused(model):
    with pytest.raises(InputError, match="no pixel has a class"):
        model.render(np.full((8, 8), 255))
