"""The generator of the image example's tasks: counting the shapes in a picture."""

import io
import random
from typing import Any

import PIL.Image
import PIL.ImageDraw

from verl_ext.core.seeding import derive_seed
from verl_ext.data.sources.base import TaskSource

SIDE = 512
GRID = 3
COUNTS = (1, 2, 3, 4)
SHAPES = ("circle", "square", "triangle")
COLOURS = ("red", "green", "blue", "yellow")
POOL = 48
"""The pictures in each split. With so few, a frozen tower soon has the features of all of them."""


class Pictures(TaskSource):
    """Pictures of one to four equal shapes on a grid. No two have the same shapes in the same cells, in any split.

    The split `shuffled` is the control: the validation rows, with their pictures dealt out so that each answer gets
    equally many pictures of each count. A reply that depends on the picture alone is right in exactly a quarter.
    """

    SPLITS = ("train", "validation", "shuffled")

    def __init__(self, name: str, split: str) -> None:
        super().__init__(name)
        self._first = 0 if split == "train" else POOL
        self._is_shuffled = split == "shuffled"
        self._scenes = _scenes(2 * POOL)

    def __len__(self) -> int:
        return POOL

    def row(self, index: int) -> dict[str, Any]:
        shown = index
        if self._is_shuffled:  # Each run of four rows has all the counts. Run r takes the next run's, rotated by r.
            run, place = divmod(index, len(COUNTS))
            shown = ((run + 1) * len(COUNTS) + (place + run) % len(COUNTS)) % POOL
        return {
            "prompt": [{"role": "user", "content": "<image>How many shapes are there?"}],
            "images": [_drawn(*self._scenes[self._first + shown])],
            "data_source": "pictures",
            "reward_model": {"ground_truth": str(COUNTS[index % len(COUNTS)])},
        }


def _scenes(count: int) -> list[tuple[str, str, tuple[int, ...]]]:
    """Return distinct scenes, each as a shape, a colour and cells. The numbers of cells go round `COUNTS`."""
    rng = random.Random(derive_seed("pictures"))
    scenes: list[tuple[str, str, tuple[int, ...]]] = []
    while len(scenes) < count:  # only `random()` gives the same numbers in every version of Python
        cells = sorted(range(GRID**2), key=lambda _: rng.random())[: COUNTS[len(scenes) % len(COUNTS)]]
        shape, colour = (options[int(rng.random() * len(options))] for options in (SHAPES, COLOURS))
        if (scene := (shape, colour, tuple(sorted(cells)))) not in scenes:
            scenes.append(scene)
    return scenes


def _drawn(shape: str, colour: str, cells: tuple[int, ...]) -> bytes:
    """Return a scene as a PNG file. A shape is two thirds of a cell wide, and off its centre by up to 8% of a cell."""
    rng = random.Random(derive_seed("pictures", shape, colour, *cells))
    picture = PIL.Image.new("P", (SIDE, SIDE), "white")  # with a palette, it compresses several times as quickly
    pen, cell = PIL.ImageDraw.Draw(picture), SIDE / GRID
    for number in cells:
        y, x = (round((place + 0.5 + 0.16 * (rng.random() - 0.5)) * cell) for place in divmod(number, GRID))
        half = round(cell / 3)
        left, top, right, bottom = x - half, y - half, x + half, y + half
        if shape == "triangle":
            pen.polygon([(x, top), (right, bottom), (left, bottom)], fill=colour)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), fill=colour)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
