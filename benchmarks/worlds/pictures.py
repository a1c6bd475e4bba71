"""Pictures of shapes and of bar charts. Those for the test are drawn in a style that no training picture has."""

import math

import numpy as np
from PIL import Image, ImageDraw

_INK = [(214, 48, 49), (39, 140, 84), (41, 98, 214)]
_CHALK = [(250, 240, 200), (190, 230, 255), (255, 200, 225), (235, 235, 235)]


def circles(chance, *, for_test):
    """Return a picture and its number of circles.

    Training has flat shapes on white. The test has a grainy dark board, and pale shapes that are turned, or hollow.
    """
    side, circles = 288 if for_test else 224, chance.randint(1, 6)
    image = Image.new("RGB", (side, side), "white")
    if for_test:
        board = np.linspace(20, 70, side)[:, None, None] + np.array([0, 20, 10])
        grain = np.random.default_rng(chance.randrange(2**32)).normal(0, 5, (side, side, 1))
        image = Image.fromarray((board + grain).clip(0, 255).astype("uint8"))
    pen, cell = ImageDraw.Draw(image), side // 4
    kinds = [0] * circles + chance.choices([3, 4], k=chance.randint(2, 5))
    for corners, place in zip(kinds, chance.sample(range(16), len(kinds)), strict=True):
        radius = chance.randint(cell // 4, 2 * cell // 5)
        x, y = (cell * at + chance.randint(radius + 3, cell - radius - 3) for at in divmod(place, 4))
        colour, hollow = chance.choice(_CHALK if for_test else _INK), for_test and chance.random() < 0.5
        paint = {"outline": colour, "width": 3} if hollow else {"fill": colour}
        if corners:
            turn = chance.uniform(0, math.tau) if for_test else math.pi / 4 if corners == 4 else -math.pi / 2
            angles = (turn + math.tau * corner / corners for corner in range(corners))
            pen.polygon([(x + radius * math.cos(each), y + radius * math.sin(each)) for each in angles], **paint)
        else:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), **paint)
    return image, circles


def bars(chance, *, for_test):
    """Return a bar chart, and the place of its tallest bar from the left.

    Training has flat bars on white. The test is a sketch on ruled, tinted paper, with an axis and hatched bars.
    """
    side, count = 288 if for_test else 224, chance.randint(4, 6)
    image = Image.new("RGB", (side, side), (236, 224, 192) if for_test else "white")
    pen, floor, left = ImageDraw.Draw(image), side - 24, 28
    if for_test:
        for y in range(12, side, 22):
            pen.line((0, y, side, y), fill=(170, 190, 214))
        pen.line([(left - 8, 10), (left - 8, floor), (side - 8, floor)], fill=(60, 50, 40), width=2)
    heights, pitch = chance.sample(range(side // 6, floor - 16, side // 12), count), (side - left - 12) // count
    for place, height in enumerate(heights):
        x, top, width, colour = left + place * pitch, floor - height, 2 * pitch // 3, chance.choice(_INK)
        if for_test:
            pen.rectangle((x, top, x + width, floor), outline=colour, width=2)
            for y in range(top + 10, floor, 7):
                pen.line((x, y, x + width, y - 10), fill=colour)
        else:
            pen.rectangle((x, top, x + width, floor), fill=colour)
    return image, heights.index(max(heights)) + 1
