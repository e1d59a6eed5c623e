"""Generated graphics for training, so that a codec that learns from photos still suits screenshots and line art."""

import string

import numpy as np
from PIL import Image, ImageDraw

_CHARACTERS = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 18)


def draw_graphics(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return [height, width, 3] pixels: panels, outlines and text in a few colors, on a plain background."""
    palette = [(255, 255, 255), (0, 0, 0), *(tuple(color) for color in rng.integers(256, size=(3, 3)).tolist())]
    background, *colors = (palette[index] for index in rng.choice(5, 5, replace=False, p=[0.6, 0.1, 0.1, 0.1, 0.1]))
    oversampling = int(rng.choice([1, 2]))  # With 2, edges are antialiased.
    image = Image.new("RGB", (oversampling * width, oversampling * height), background)
    draw = ImageDraw.Draw(image)
    for kind in rng.choice(4, rng.integers(2, 12), p=rng.dirichlet([0.6] * 4)):
        corners = rng.uniform(-0.2, 1.2, (2, 2)) * image.size
        box = np.sort(corners, 0).ravel().tolist()
        color = colors[rng.integers(len(colors))]
        line_width = int(rng.integers(1, 4)) * oversampling
        match kind:
            case 0:
                draw.rectangle(box, color)
            case 1:
                draw.ellipse(box, outline=color, width=line_width)
            case 2:
                draw.line(corners.ravel().tolist(), color, line_width)
            case _:
                text = "\n".join(map("".join, rng.choice(_CHARACTERS, (rng.integers(1, 6), rng.integers(4, 30)))))
                draw.text((box[0], box[1]), text, color, font_size=oversampling * rng.uniform(10, 24))
    return np.array(image.reduce(oversampling))
