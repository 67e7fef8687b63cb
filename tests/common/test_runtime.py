"""Small parts of common/."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from skimage.metrics import peak_signal_noise_ratio

from common.errors import InputError, require
from common.pixels import grid_coordinates, psnr
from common.runtime.devices import gpu_of_rank, patient_threads, requested_gpus
from common.world import World
from tests.samples import noise_images


def test_psnr_matches_scikit_image():
    a, b = noise_images(2, 4, 3, 8, 8)
    expected = [peak_signal_noise_ratio(*pair) for pair in zip(a, b, strict=True)]
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    assert psnr(a, b, peak=255).tolist() == pytest.approx(expected)
    assert psnr(a / 255, b / 255).tolist() == pytest.approx(expected)
    assert psnr(a[0], a[0]) == torch.inf
    with pytest.raises(ValueError, match="shapes"):
        psnr(a, b[:, :1])


def test_grid_coordinates_are_pixel_centres():
    expected = F.affine_grid(torch.eye(2, 3)[None], [1, 1, 3, 5], align_corners=False)[0]
    torch.testing.assert_close(grid_coordinates(3, 5).flip(-1), expected)
    assert grid_coordinates(1, 1, 2).tolist() == [[[[0, 0, -0.5], [0, 0, 0.5]]]]


def test_only_the_threads_started_inside_stay_patient():
    before = os.sched_getscheduler(0)
    with ThreadPoolExecutor(1) as inside:
        with patient_threads():
            inside.submit(int).result()
        assert inside.submit(os.sched_getscheduler, 0).result() == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == before


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    expected = {"auto": [0, 1, 2, 3], "cuda": [0, 1, 2, 3], "cpu": [], "3,1": [3, 1], "cuda:2": [2]}
    assert {device: requested_gpus(device) for device in expected} == expected
    assert gpu_of_rank([3, 1], 1) == torch.device("cuda:1")
    for device in ("4", "gpu", "-1"):
        with pytest.raises(InputError, match="--device"):
            requested_gpus(device)
    with pytest.raises(InputError, match="more ranks than GPUs"):
        gpu_of_rank([3, 1], 2)


@pytest.mark.parametrize(("count", "size"), [(0, 2), (2, 3), (24, 7)])
def test_shares_are_even_and_cover_everything_once(count, size):
    shares = [World(rank, size).share(count) for rank in range(size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_missing_library_gives_the_pip_command():
    with pytest.raises(InputError, match="pip install not-there"):
        require("not_there.module", "not-there")
