"""Which matrices were multiplied by an orthogonal one?

A rotation counts only where something undoes it: the embedding, rotated alike, or the engine, told to by the config.
Swapped nibbles are orthogonal too, so a mere change of order is none.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch.nn.functional import normalize

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.recipe import declared_transforms
from layerproof.io.reader import Reader
from layerproof.models.names import Role
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.measure.sample import SAMPLE_ROWS, Sample, read_sample
from layerproof.stages.projections.recipes.smoothing import ChannelLink

# Cosines. Rounding leaves 0.99 of a matrix and of its rows' inner products, and GPTQ 0.95. Another model has 0.
UNLIKE, ALIKE = 0.5, 0.85
WIDTH = 256  # the columns that are compared with each other
SAME_SIZE = 1.04  # GPTQ's noise adds up to 2% to a norm
SIMILAR_SIZE = 1.5  # some rows have about their share of a matrix's norm
# Only a whole matrix shows a rotation of its outputs. The smallest few of those sampled are read so.
WHOLE_MATRICES, MAX_WHOLE_ELEMENTS, POWER_STEPS = 3, 2**26, 30


def rotated_matrices(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    links: Sequence[ChannelLink],
    compared: Mapping[Role, Matrix],
    reader: Reader,
) -> frozenset[str]:
    unlike = [sample for sample in samples if abs(_cosine(sample.ours, sample.theirs)) < UNLIKE]
    if not unlike:
        return frozenset()
    everything = frozenset(matrix.name for matrix in compared.values())
    if _residual_is_rotated(links, compared, reader):
        return everything
    locations = {location for _, location in declared_transforms(checkpoint)}
    mixed = [sample for sample in unlike if not _is_reordered(sample)]
    found = [sample.matrix for sample in mixed if "weight_input" in locations and _keeps_its_rows(sample)]
    others = [sample for sample in mixed if sample.matrix not in found and _have_one_size(sample, SIMILAR_SIZE)]
    outputs_too = "weight_output" in locations and _keep_their_spectra([sample.matrix for sample in others], reader)
    found += [sample.matrix for sample in others if outputs_too]
    if found and any(link.is_from_norm and _is_folded_away(link.producer) for link in links):
        return everything

    # A kind of projection is rotated in every layer or in none. One that was not sampled goes with the most.
    sampled, usual = {sample.matrix.name for sample in samples}, len(found) > len(samples) / 2
    alike = sampled - {sample.matrix.name for sample in unlike}
    parts = {sample.matrix.role.part: False for sample in samples} | {matrix.role.part: True for matrix in found}
    parts |= {sample.matrix.role.part: False for sample in samples if sample.matrix.name in alike}
    if outputs_too:
        parts |= {f"{part}.bias": is_rotated for part, is_rotated in parts.items()}
    rotated = (matrix.name for role, matrix in compared.items() if parts.get(role.part, usual and not matrix.is_plain))
    return frozenset(rotated) - (sampled - {matrix.name for matrix in found})


def _residual_is_rotated(links: Sequence[ChannelLink], compared: Mapping[Role, Matrix], reader: Reader) -> bool:
    """The embedding is unlike the source's, yet what the projections make of its tokens is the same."""
    embedding = compared.get(Role("", None, None, "embed_tokens"))
    if embedding is None:
        return False
    start = max(0, embedding.weight.shape[0] - SAMPLE_ROWS) // 2  # either end may hold tokens that were never trained
    tokens = read_sample(embedding, reader, start, start + SAMPLE_ROWS)
    if not abs(_cosine(tokens.ours, tokens.theirs)) < UNLIKE:
        return False

    def agrees(link: ChannelLink, offset: int) -> bool:
        projection, norm = link.consumer, link.producer
        ours = projection.ours * (norm.ours + offset) @ tokens.ours.T
        return _cosine(ours, projection.theirs * (norm.theirs + offset) @ tokens.theirs.T) > ALIKE

    readers = [link for link in links if link.is_from_norm and len(link.columns) == tokens.ours.shape[1]]
    return sum(agrees(link, 0) or agrees(link, 1) for link in readers) > len(readers) / 2


def _is_folded_away(norm: Sample) -> bool:
    """SpinQuant first moves each norm's weights into its projections, and centres the embedding."""
    return len(norm.ours.unique()) == 1 < len(norm.theirs.unique()) and bool(norm.ours.all())


def _keeps_its_rows(sample: Sample) -> bool:
    """A rotation of the inputs keeps the rows' inner products."""
    products = [(rows @ rows.T).fill_diagonal_(0) for rows in (sample.ours, sample.theirs)]
    return _cosine(*products) > ALIKE and _have_one_size(sample, SAME_SIZE)


def _keep_their_spectra(matrices: Sequence[Matrix], reader: Reader) -> bool:
    """Any rotation keeps a matrix's norm and its largest singular value."""
    sizes = {index: math.prod(matrix.weight.shape) for index, matrix in enumerate(matrices)}
    smallest = [index for index in sorted(sizes, key=sizes.__getitem__) if sizes[index] <= MAX_WHOLE_ELEMENTS]
    votes = []
    for index in smallest[:WHOLE_MATRICES]:
        sample = read_sample(matrices[index], reader, 0, matrices[index].weight.shape[0])
        ratio = _largest_singular_value(sample.ours) / _largest_singular_value(sample.theirs)
        votes.append(_have_one_size(sample, SAME_SIZE) and 1 / SAME_SIZE < ratio < SAME_SIZE)
    return sum(votes) > len(votes) / 2


def _largest_singular_value(matrix: torch.Tensor) -> float:
    vector = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(POWER_STEPS):
        vector = normalize(matrix @ vector @ matrix, dim=0)
    return float((matrix @ vector).norm())


def _have_one_size(sample: Sample, within: float) -> bool:
    return bool(1 / within < sample.ours.norm() / sample.theirs.norm() < within)


def _is_reordered(sample: Sample) -> bool:
    """Whether most of the source's rows are among ours, or most of its columns."""
    sides = (sample.ours, sample.theirs), (sample.ours[:, :WIDTH].T, sample.theirs[:, :WIDTH].T)
    return any((normalize(theirs) @ normalize(ours).T).abs().amax(1).median() > ALIKE for ours, theirs in sides)


def _cosine(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one * other).sum() / (one.norm() * other.norm()))
