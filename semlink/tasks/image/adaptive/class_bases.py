"""The transform classes: each is a Karhunen-Loève transform (KLT) of a block's AC coefficients, with its spectrum."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from semlink.tasks.image.adaptive.lapped_dct import AC_COUNT, ROTATED_COUNT, build_symmetries

SYMMETRY_COUNT = 8
BASIS_COUNT = 32
_SYMMETRY_INDICES, _SYMMETRY_SIGNS = build_symmetries()
# The signs of each parity group in each mirror image, and the groups' members, padded with an index past the last.
_PARITY_SIGNS, _PARITIES = _SYMMETRY_SIGNS[:4, :ROTATED_COUNT].unique(dim=1, return_inverse=True)
_PARITY_GROUPS = pad_sequence([(parity == _PARITIES).nonzero()[:, 0] for parity in range(4)], True, ROTATED_COUNT)


class ClassBases(nn.Module):
    """Class c applies symmetry c mod 8, then rotates the low frequencies by basis c // 8.

    The results are a block's components. `std` has their standard deviations up to a gain, in no particular order.
    """

    bases: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bases", torch.eye(ROTATED_COUNT).repeat(BASIS_COUNT, 1, 1))
        self.register_buffer("std", torch.ones(BASIS_COUNT, AC_COUNT))

    def sort_spectra(self) -> tuple[Tensor, Tensor]:
        """Return each basis's standard deviations in decreasing order, as stored, and the components' indices."""
        return self.std.half().cpu().double().sort(descending=True, stable=True)

    def compute_components(self, coefficients: Tensor, classes: Tensor) -> Tensor:
        """Return the components of [blocks, AC_COUNT] `coefficients`, each in its class."""
        return self._rotate_low_frequencies(apply_symmetries(coefficients, classes), classes, self.bases)

    def compute_coefficients(self, components: Tensor, classes: Tensor) -> Tensor:
        """Invert `compute_components`."""
        symmetries = classes % SYMMETRY_COUNT
        signed = (
            self._rotate_low_frequencies(components, classes, self.bases.mT)
            * _SYMMETRY_SIGNS.to(components)[symmetries]
        )
        return signed.gather(1, _SYMMETRY_INDICES.to(classes.device)[symmetries])  # A transposition is its own inverse.

    @torch.no_grad()
    def compute_weighted_energies(self, coefficients: Tensor, weights: Tensor) -> Tensor:
        """Return Σ weights · component² in every class of the first len(`weights`) bases.

        `coefficients` is [blocks, AC_COUNT], `weights` [bases, AC_COUNT, n], and the result [blocks, classes, n].
        """
        oriented = torch.stack([coefficients, coefficients[:, _SYMMETRY_INDICES[-1]]])
        # Mirroring negates whole groups of coefficients, so four mirror images need only one product for each group.
        grouped = (
            F.pad(oriented[..., :ROTATED_COUNT], (0, 1)).flatten(0, 1)[:, _PARITY_GROUPS].transpose(0, 1).contiguous()
        )
        grouped_bases = F.pad(self.bases[: len(weights)], (0, 0, 0, 1))[:, _PARITY_GROUPS]
        signs = _PARITY_SIGNS.to(coefficients)
        totals = [
            (signs @ (grouped @ basis).flatten(1)).square_().view(-1, ROTATED_COUNT) @ basis_weights[:ROTATED_COUNT]
            for basis, basis_weights in zip(grouped_bases, weights, strict=True)
        ]
        rotated_totals = torch.stack(totals).unflatten(1, (4, 2, -1)).permute(3, 0, 2, 1, 4)
        other_totals = torch.einsum("tbi,kin->bktn", oriented[..., ROTATED_COUNT:].square(), weights[:, ROTATED_COUNT:])
        return (rotated_totals + other_totals[:, :, :, None]).flatten(1, 3)

    def _rotate_low_frequencies(self, values: Tensor, classes: Tensor, matrices: Tensor) -> Tensor:
        order = (classes // SYMMETRY_COUNT).argsort()
        groups = _split_by_basis(values[order, :ROTATED_COUNT], classes)
        rotated = torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
        return torch.cat([rotated[order.argsort()], values[:, ROTATED_COUNT:]], 1)


def apply_symmetries(coefficients: Tensor, classes: Tensor) -> Tensor:
    """Mirror and transpose each row of [blocks, AC_COUNT] `coefficients` as its class does."""
    symmetries = classes % SYMMETRY_COUNT
    permuted = coefficients.gather(1, _SYMMETRY_INDICES.to(classes.device)[symmetries])
    return permuted * _SYMMETRY_SIGNS.to(coefficients)[symmetries]


def _split_by_basis(sorted_values: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
    return sorted_values.split((classes // SYMMETRY_COUNT).bincount(minlength=BASIS_COUNT).tolist())
