"""Makes the sample clip: one shape of each class, on paths that close, so that it loops without a jump.

python -m training.clip service/models/defaults/shapes.mp4
"""

import sys

import av
import numpy as np

from training.scenes import CLASS_NAMES, Image, Scene, paint, unit_outline

WIDTH, HEIGHT = 640, 360
FRAMES_PER_S, FRAMES = 15, 180

_COLOURS = ((214, 58, 52), (48, 92, 214), (236, 178, 48), (52, 150, 96), (72, 60, 88))
_RADII = (38, 46, 50, 52, 44)
_SKY, _GROUND = (198, 210, 222), (232, 228, 216)


def clip_scene(frame: int) -> Scene:
    """The shapes follow one another round an oval that breathes, and turn as they go."""
    rng, turn = np.random.default_rng(1), 2 * np.pi * frame / FRAMES
    image: Image = np.linspace(_SKY, _GROUND, HEIGHT).astype(np.uint8)[:, None].repeat(WIDTH, axis=1)
    boxes = []
    for class_id, (colour, radius) in enumerate(zip(_COLOURS, _RADII, strict=True)):
        angle = turn + 2 * np.pi * class_id / len(CLASS_NAMES)
        reach = 0.92 + 0.08 * np.sin(3 * turn + 2 * class_id)
        centre = np.array([WIDTH / 2 + 250 * reach * np.cos(angle), HEIGHT / 2 + 112 * reach * np.sin(angle)])
        spin = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        outline = centre + radius * unit_outline(rng, class_id) @ spin
        paint(image, outline, colour)
        boxes.append(np.concatenate([outline.min(axis=0), outline.max(axis=0)]))
    return Scene(image, np.array(boxes), np.arange(len(CLASS_NAMES)))


def write_clip(path: str) -> None:
    """H.264 with no B-frames and a key frame every two seconds, as a camera sends it."""
    with av.open(path, "w", options={"movflags": "+faststart"}) as file:
        options = {"crf": "27", "preset": "veryslow", "bf": "0", "refs": "2", "g": str(2 * FRAMES_PER_S)}
        stream = file.add_stream("libx264", FRAMES_PER_S, options, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for frame in range(FRAMES):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(clip_scene(frame).image, "rgb24")))
        file.mux(stream.encode(None))


if __name__ == "__main__":
    write_clip(sys.argv[1])
