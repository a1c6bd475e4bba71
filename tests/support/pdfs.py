"""PDFs as different programs write them."""

import io
import random

from PIL import Image
from reportlab import rl_config
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

rl_config.useA85 = False  # Encoding pictures as text would take most of the time.
pdfmetrics.registerFont(TTFont("Vera", "Vera.ttf"))  # It has the ligatures.


def pdf(*pages, password=None, picture=0):
    """A page is a list of (x, row, text), drawn in that order. `picture` is the side of a noisy one on each page."""
    canvas = Canvas(file := io.BytesIO(), encrypt=password, invariant=True)
    for number, page in enumerate(pages):
        canvas.setFont("Vera", 9)
        for x, row, text in page:
            canvas.drawString(x, 800 - 12 * row, text)
        if picture:
            noise = Image.frombytes("L", (picture, picture), random.Random(number).randbytes(picture**2))
            canvas.drawImage(ImageReader(noise), 50, 20, 100, 100)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def column(lines, x=50, first=0):
    return [(x, row, line) for row, line in enumerate(lines, first)]
