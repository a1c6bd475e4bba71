"""Count the shapes that match a sample. The text is the same in every case: all that varies is in the picture."""

import io
import random

from PIL import Image, ImageDraw

from trinity import Driver, Observation, Receipt, Session

COLOURS = [(214, 48, 49), (39, 160, 84), (41, 98, 214)]
KINDS = [(colour, shape) for colour in COLOURS for shape in ("ellipse", "rectangle")]
TEXT = "How many shapes below the line have the same colour and form as the sample in the frame?"


class Shapes(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        chance = random.Random(instance["seed"])
        sample, count = chance.choice(KINDS), chance.randint(1, 7)
        others = chance.choices([kind for kind in KINDS if kind != sample], k=chance.randint(4, 8))
        picture = Image.new("RGB", (320, 320), "white")
        pen = ImageDraw.Draw(picture)
        pen.rectangle((132, 4, 188, 56), outline="black", width=2)
        pen.line((0, 62, 320, 62), fill="black", width=2)
        getattr(pen, sample[1])((145, 15, 175, 45), fill=sample[0])
        for (colour, shape), cell in zip([sample] * count + others, chance.sample(range(20), 20), strict=False):
            side = chance.randint(22, 40)
            x, y = (64 * at + chance.randint(3, 60 - side) for at in (cell % 5, 1 + cell // 5))
            getattr(pen, shape)((x, y, x + side, y + side), fill=colour)
        picture.save(file := io.BytesIO(), "PNG")
        schema = {"type": "integer", "minimum": 0, "maximum": 9}
        return Session(observation=Observation(text=TEXT, images=[file.getvalue()]), action_schema=schema, state=count)

    def step(self, session, action):
        feedback = None if action == session.state else f"There were {session.state}."
        return Receipt(observation=Observation(text="Noted."), done=True, success=not feedback, feedback=feedback)


def create_driver(options):
    return Shapes(options)
