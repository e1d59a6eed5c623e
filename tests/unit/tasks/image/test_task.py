"""The task `image`: each of its codecs, against the physics and against `image-fast`."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from semlink import Channel
from semlink.io.images import decode_image
from semlink.layers import tiling
from semlink.radio.signal import Received, compute_energy
from semlink.runtime.compile import eager_mode
from semlink.tasks.image.fast_task import compute_symbol_budget
from tests.helpers.assertions import compute_psnr
from tests.helpers.inputs import CAT, COFFEE

RATE = 1 / 16
PHOTO = decode_image(COFFEE.read_bytes()).crop((100, 40, 420, 280))
with_each_photo_codec = pytest.mark.parametrize("tuned_snr_db", [1, 10], ids=["layered", "adaptive"])


def draw_screenshot():
    image = Image.new("RGB", PHOTO.size, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 320, 28), fill="navy")
    draw.rectangle((0, 28, 70, 240), fill="gainsboro")
    for row in range(8):
        draw.text((80, 40 + 18 * row), f"Line {row} of a text in a window", fill="black", font_size=13)
    return image


def draw_line_art():
    image = Image.new("RGB", PHOTO.size, "white")
    for radius in range(20, 120, 24):
        ImageDraw.Draw(image).circle((150, 120), radius, outline="black", width=2)
    return image


def draw_color_bars():
    colors = [[(255 * (index >> bit & 1)) for bit in (1, 2, 0)] for index in range(7, -1, -1)]
    return Image.fromarray(np.uint8([colors])).resize(PHOTO.size, Image.Resampling.NEAREST)


IMAGES = {
    "color bars": draw_color_bars(),
    "black": Image.new("RGB", PHOTO.size),
    "screenshot": draw_screenshot(),
    "line art": draw_line_art(),
    "flat": Image.new("RGB", PHOTO.size, (200, 30, 90)),
    "night": PHOTO.point(lambda value: int(90 * (value / 255) ** 3)),
}


def encode_images(link, images, tuned_snr_db, task_name="image", rate=RATE):
    task = link.model.get_task(task_name).with_tuned_snr(tuned_snr_db)
    pixels = torch.from_numpy(np.stack(images))
    with torch.inference_mode():
        return task.encode(link.model.core, {"pixels": pixels}, rate)[0]


def decode_images(link, received, size, tuned_snr_db, task_name="image", rate=RATE):
    task = link.model.get_task(task_name).with_tuned_snr(tuned_snr_db)
    with torch.inference_mode():
        return task.decode(link.model.core, received, rate, size[::-1])


def measure_psnr(link, image, tuned_snr_db, snr_db, task_name="image"):
    received = Channel(snr_db=snr_db)(encode_images(link, [image], tuned_snr_db, task_name), seed=0)
    (pixels,) = decode_images(link, received, image.size, tuned_snr_db, task_name)
    return min(60, compute_psnr(Image.fromarray(pixels.numpy()), image))


@settings(max_examples=8)
@given(st.integers(150, 300), st.integers(150, 300), st.floats(1 / 48, 1 / 3), st.integers(-6, 18))
@example(193, 193, 1 / 48, 18)
@example(193, 193, 1 / 3, 18)
@example(193, 193, 1 / 3, -6)
@example(65, 465, 1 / 48, 18)
@example(2, 2400, 1 / 48, 18)
def test_a_message_has_its_budget_and_unit_power(link, width, height, rate, tuned_snr_db):
    image = PHOTO.resize((width, height))
    symbols = encode_images(link, [image], tuned_snr_db, rate=rate)
    task = link.model.get_task("image").with_tuned_snr(tuned_snr_db)
    assert symbols.shape[1] == sum(task.count_symbols(rate, (height, width)))
    assert symbols.shape[1] == compute_symbol_budget(rate, (height, width))
    assert compute_energy(symbols).mean().item() == pytest.approx(1, abs=1e-3)
    (pixels,) = decode_images(link, Received.from_noiseless(symbols), image.size, tuned_snr_db, rate=rate)
    mean_color_psnr_db = compute_psnr(image.resize((1, 1)).resize(image.size), image)
    assert compute_psnr(Image.fromarray(pixels.numpy()), image) > mean_color_psnr_db + 2


@with_each_photo_codec
def test_a_photo_gains_on_the_released_codec(link, tuned_snr_db):
    released_psnr_db = measure_psnr(link, PHOTO, tuned_snr_db, tuned_snr_db, "image-fast")
    assert measure_psnr(link, PHOTO, tuned_snr_db, tuned_snr_db) > released_psnr_db + 0.5


@with_each_photo_codec
@pytest.mark.parametrize("snr_offset_db", [-6, 6])
def test_a_wrong_snr_is_no_worse_than_with_the_released_codec(link, tuned_snr_db, snr_offset_db):
    snrs_db = (tuned_snr_db, tuned_snr_db + snr_offset_db)
    assert measure_psnr(link, PHOTO, *snrs_db) >= measure_psnr(link, PHOTO, *snrs_db, "image-fast")


@with_each_photo_codec
@pytest.mark.parametrize("image_name", IMAGES)
def test_other_content_is_no_worse_than_with_the_released_codec(link, tuned_snr_db, image_name):
    arguments = (link, IMAGES[image_name], tuned_snr_db, tuned_snr_db)
    assert measure_psnr(*arguments) >= measure_psnr(*arguments, "image-fast")


def test_a_deep_fade_degrades_the_image_in_steps(link):
    """The steepest step is where the levels stop arriving, 8 to 10 dB below the tuned SNR."""
    psnrs_db = np.array([measure_psnr(link, PHOTO, 10, snr_db) for snr_db in range(10, -5, -2)])
    assert (np.diff(psnrs_db) < 0).all()
    assert (np.diff(psnrs_db) > -5).all()
    assert psnrs_db[-1] > compute_psnr(PHOTO.resize((1, 1)).resize(PHOTO.size), PHOTO) + 3


def test_a_small_image_is_sent_as_by_the_released_codec(link):
    images = [PHOTO.resize((32, 32))]
    assert encode_images(link, images, 10).equal(encode_images(link, images, 10, "image-fast"))


@with_each_photo_codec
def test_tiles_leave_no_seams(link, monkeypatch, tuned_snr_db):
    image = PHOTO.resize((640, 80))
    with eager_mode():
        symbols = encode_images(link, [image], tuned_snr_db)
        received = Channel(snr_db=tuned_snr_db)(symbols, seed=0)
        pixels = decode_images(link, received, image.size, tuned_snr_db)
        monkeypatch.setattr(tiling, "MAX_TILE_CELL_COUNT", 100)
        torch.testing.assert_close(encode_images(link, [image], tuned_snr_db), symbols, rtol=0, atol=1e-2)
        tiled_pixels = decode_images(link, received, image.size, tuned_snr_db)
    torch.testing.assert_close(tiled_pixels.int(), pixels.int(), rtol=0, atol=1)


@with_each_photo_codec
def test_a_message_does_not_depend_on_its_batch(link, tuned_snr_db):
    images = [PHOTO, decode_image(CAT.read_bytes()).resize(PHOTO.size)]
    with eager_mode():
        symbols = encode_images(link, images, tuned_snr_db)
        torch.testing.assert_close(encode_images(link, images[1:], tuned_snr_db), symbols[1:], rtol=0, atol=1e-2)
        received = Channel(snr_db=tuned_snr_db)(symbols, seed=0)
        batched = decode_images(link, received, PHOTO.size, tuned_snr_db)
        single = decode_images(link, Received(received.symbols[1:], received.snr[1:]), PHOTO.size, tuned_snr_db)
    torch.testing.assert_close(single.int(), batched[1:].int(), rtol=0, atol=1)


@with_each_photo_codec
def test_an_erased_message_reveals_nothing(link, tuned_snr_db):
    symbols = encode_images(link, [PHOTO, IMAGES["screenshot"]], tuned_snr_db)
    first, second = decode_images(link, Received(symbols, torch.zeros(symbols.shape)), PHOTO.size, tuned_snr_db)
    torch.testing.assert_close(first.int(), second.int(), rtol=0, atol=1)


@with_each_photo_codec
@pytest.mark.parametrize("amplitude", [0, 1, 1e6, 1e30])
def test_arbitrary_symbols_decode_to_an_image(link, tuned_snr_db, amplitude):
    shape = (1, compute_symbol_budget(RATE, PHOTO.size))
    symbols = amplitude * torch.randn(shape, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    pixels = decode_images(link, Received.from_noiseless(symbols), PHOTO.size, tuned_snr_db)
    assert pixels.shape == (1, PHOTO.height, PHOTO.width, 3)
