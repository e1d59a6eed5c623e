"""The lapped DCT against SciPy's DCT, and the class transforms against their definitions."""

import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

from semlink.components.seeding import fork_seeded_rng
from semlink.tasks.image.adaptive.class_bases import ClassBases, apply_symmetries
from semlink.tasks.image.adaptive.class_code import CLASS_COUNT
from semlink.tasks.image.adaptive.fitting import fit_classes
from semlink.tasks.image.adaptive.lapped_dct import AC_COUNT, DC_COUNT, ROTATED_COUNT, LappedDct


@pytest.fixture(scope="module")
def codec(link):
    return link.model.get_task("image").adaptive_codec


def sample_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_without_a_border_filter_the_transform_is_a_three_dimensional_dct():
    planes = sample_normal(1, 3, 16, 16)
    expected = torch.from_numpy(scipy.fft.dctn(planes[0].numpy(), norm="ortho"))
    coefficients = LappedDct().analyze_planes(planes).flatten()
    torch.testing.assert_close(coefficients.sort().values, expected.flatten().sort().values)
    torch.testing.assert_close(coefficients[:DC_COUNT], expected[:, 0, 0])


@given(st.integers(1, 5), st.integers(1, 5))
def test_synthesis_inverts_analysis(codec, row_count, column_count):
    planes = sample_normal(2, 3, 16 * row_count, 16 * column_count)
    reconstruction = codec.transform.synthesize_planes(codec.transform.analyze_planes(planes))
    torch.testing.assert_close(reconstruction, planes, rtol=0, atol=1e-4)


def test_the_symmetries_are_the_mirror_images_and_transposes(codec):
    planes = sample_normal(1, 3, 48, 48)
    variants = [oriented.flip(axes) for oriented in (planes, planes.mT) for axes in ([], [2], [3], [2, 3])]
    center_blocks = codec.transform.analyze_planes(torch.cat(variants))[:, 1, 1, DC_COUNT:]
    actual = apply_symmetries(center_blocks[:1].expand(8, -1), torch.arange(8))
    torch.testing.assert_close(actual, center_blocks, rtol=0, atol=1e-4)


def test_every_class_transform_is_invertible(codec):
    coefficients = sample_normal(CLASS_COUNT, AC_COUNT)
    classes = torch.arange(CLASS_COUNT).flip(0)
    components = codec.class_bases.compute_components(coefficients, classes)
    actual = codec.class_bases.compute_coefficients(components, classes)
    torch.testing.assert_close(actual, coefficients, rtol=0, atol=3e-3)


def test_the_search_scores_the_components_that_are_sent(codec):
    block = sample_normal(1, AC_COUNT)
    weights = sample_normal(len(codec.class_bases.bases), AC_COUNT, 2)
    classes = torch.arange(CLASS_COUNT)
    components = codec.class_bases.compute_components(block.expand(CLASS_COUNT, -1), classes)
    expected = (components.square()[..., None] * weights[classes // 8]).sum(1)
    actual = codec.class_bases.compute_weighted_energies(block, weights)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


def test_fitting_finds_the_direction_of_a_source():
    with fork_seeded_rng(0):
        direction = torch.nn.functional.normalize(torch.randn(ROTATED_COUNT), dim=0)
        blocks = 0.3 * torch.randn(300, AC_COUNT)
        blocks[:, :ROTATED_COUNT] += 40 * torch.randn(300, 1) * direction
        class_bases = ClassBases()
        fit_classes(class_bases, blocks)
    strongest_vector = class_bases.bases[0, :, class_bases.std[0].argmax()]
    assert abs(strongest_vector @ direction) > 0.95
