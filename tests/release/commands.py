"""A user's work with a release, at the smallest size: each command of each script, and the data that they need.

pin.py runs these with the released code, and stores them with the folder. test_stored_files.py runs them again there.
"""

import numpy as np
import trimesh
from PIL import Image

from data.meshes import write_mesh
from models.surface import Mesh
from tests.samples import adobe_rgb_exif

# Every run takes four steps. The stored folder has only the checkpoint of the second, so that it can be resumed.
BUDGET = "--steps 4 --save-every 2 --eval-every 2 --global-batch 4"
MESHES = "--data-dir meshes --n-val 1 --n-test 1 --num-points 200 --pairs 100 --input-res 8"
STREETS = "--data-dir streets --builtin-scenes 2 --test-scenes 1"
LABEL_MAP = "streets/train/Town01/weather_00/HorizontalCameras_00/semantic_segmentation/000000.png"

PREPARING = {
    "gifs": f"train_gifs.py prepare {MESHES}",
    "gvs": f"train_gvs.py prepare --config smoke {STREETS}",
}
TRAINING = {  # each into runs/NAME
    "ddpm": "train_ddpm.py --config smoke --data-dir photos --widths 4 --attention-at 8 --snapshot-every 1",
    "split": "train_ddpm.py --config smoke --data-dir split --widths 4 --attention-at 8",
    "flow": "examples/train_flow.py --config smoke --data-dir photos --width 8 --depth 1",
    "gpt": "examples/train_gpt.py --config smoke --width 8 --layers 1",
    "holo": "train_holo.py --config smoke --data-dir split",
    "inr": "run_inr_compress.py --config smoke --data-dir photos",
    "latent": "examples/train_photo_codec.py --config smoke --data-dir photos --width 2 --depth 0 --val-images 1",
    "gifs": f"train_gifs.py --config grid-smoke {MESHES} --widths 2 --hidden 4",
    "gvs": f"train_gvs.py --config smoke {STREETS} --sun-steps 1 --sun-widths 2,2 --ndf 2 --num-d 1",
    "video": "train_gvs.py --config smoke --data-dir video --sun-widths 2,2 --ndf 2 --num-d 1",
}
EVALUATING = {  # each with runs/NAME, into scores/NAME
    "ddpm": "train_ddpm.py evaluate --data-dir photos --count 8 --sample-steps 3 --features random-cnn",
    "holo": "train_holo.py evaluate --data-dir photos --count 1 --methods net double-phase",
    "inr": "run_inr_compress.py evaluate --data-dir photos --count 1 --fit-steps 5 --refine-steps 0",
    "latent": "run_inr_compress.py evaluate --data-dir photos --count 1 --bytes 60 --effort fast",
    "gifs": "train_gifs.py evaluate --data-dir meshes --n-test 1 --split test --resolution 12 --score-samples 500",
    "gvs": "train_gvs.py evaluate --data-dir streets --features none",
}
USING = {  # each into out/NAME
    "samples": "train_ddpm.py sample --checkpoint runs/ddpm --count 2 --sample-steps 3",
    "exported": "train_ddpm.py export --checkpoint runs/ddpm",
    "holograms": "train_holo.py generate photos/0.png --checkpoint runs/holo",
    "reconstructed": "train_holo.py reconstruct out/holograms",
    "inr": "run_inr_compress.py encode photos/0.png --checkpoint runs/inr --fit-steps 5 --refine-steps 0",
    "inr-decoded": "run_inr_compress.py decode out/inr",
    "latent": "run_inr_compress.py encode photos/0.png --checkpoint runs/latent --bytes 60 --effort fast",
    "latent-decoded": "run_inr_compress.py decode out/latent",
    "meshes": "train_gifs.py generate cloud.xyz --checkpoint runs/gifs --resolution 12",
    "views": f"train_gvs.py render {LABEL_MAP} --checkpoint runs/gvs --frames 2",
    "averaged": "train_ddpm.py sample --checkpoint runs/ddpm --count 2 --sample-steps 3 --ema-length 0.08",
    "ddpm-weights": "train_ddpm.py export --checkpoint runs/ddpm --format safetensors",
    "holo-weights": "train_holo.py export --checkpoint runs/holo",
    "gifs-weights": "train_gifs.py export --checkpoint runs/gifs",
    "gvs-weights": "train_gvs.py export --checkpoint runs/gvs",
    "exports-samples": "train_ddpm.py sample --checkpoint out/ddpm-weights/model.safetensors --count 2",
    "exports-holograms": "train_holo.py generate photos/0.png --checkpoint out/holo-weights/model.safetensors",
    "exports-meshes": (
        "train_gifs.py generate cloud.xyz --checkpoint out/gifs-weights/model.safetensors --resolution 12"
    ),
    "exports-views": f"train_gvs.py render {LABEL_MAP} --checkpoint out/gvs-weights/model.safetensors --frames 1",
    "flow-weights": "examples/train_flow.py export --checkpoint runs/flow",
    "flow-samples": "examples/train_flow.py sample --checkpoint out/flow-weights/model.safetensors --count 2",
    "codes": "train_holo.py generate photos/0.png --checkpoint runs/holo --levels levels.txt --frames 2",
    "codes-reconstructed": "train_holo.py reconstruct out/codes",
    "shipped": "run_inr_compress.py encode photos/0.png --bytes 120 --effort fast",
    "shipped-decoded": "run_inr_compress.py decode out/shipped",
}


def write_inputs(folder):
    """Ten smooth colour pictures, alone, in splits and as a video with labels; three meshes, a cloud, and levels."""
    rng = np.random.default_rng(0)
    for name in ("photos", "split/train", "split/test", "video/images", "video/labels"):
        (folder / name).mkdir(parents=True)
    for index in range(10):
        corners = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8))
        photo = corners.resize((32, 32), Image.Resampling.BILINEAR)
        photo.save(folder / f"photos/{index}.png")
        photo.save(folder / f"split/{'train' if index < 7 else 'test'}/{index}.jpg", exif=adobe_rgb_exif())
        photo.save(folder / f"video/images/clip_{index}.png")
        Image.fromarray(np.asarray(photo)[..., 0] // 100).save(folder / f"video/labels/clip_{index}.png")
    (folder / "levels.txt").write_text("0\n1\n2.5\n4.5\n")
    for index in range(3):
        box = trimesh.creation.box(extents=(1, 0.5 + 0.1 * index, 0.3))
        write_mesh(folder / f"meshes/{index}.obj", Mesh(box.vertices, box.faces))
    points = rng.normal(size=(300, 3))
    np.savetxt(folder / "cloud.xyz", points / np.linalg.norm(points, axis=1, keepdims=True), "%.3f")


def start(jobs, scripts, command, *flags):
    """Run one of the commands above with the script of that name in the folder `scripts`."""
    script, *words = command.split()
    return jobs.start(scripts / script, *words, *flags)


def as_json():
    return {"budget": BUDGET, "preparing": PREPARING, "training": TRAINING, "evaluating": EVALUATING, "using": USING}
