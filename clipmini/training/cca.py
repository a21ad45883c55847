"""Fitting a `CCAProjection`: regularized canonical correlation analysis of image embeddings and caption n-grams."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.data.batches import EVAL_BATCH_SIZE, ModelInputs
from clipmini.data.split import PairIndex
from clipmini.evaluation.retrieval import Retrieval
from clipmini.model.cca import CCAProjection, compute_hubness
from clipmini.model.clip import CLIP, run_tower
from clipmini.model.image_towers import VisionTransformer
from clipmini.model.tokenizer import FIRST_WORD_ID

# Each ridge is equivalent to this many additional uncorrelated samples.
IMAGE_RIDGE, TEXT_RIDGE = 150, 300
STATISTICS_RIDGES = 2000, 8000  # replace IMAGE_RIDGE when there are stem statistics; a longer run prefers the larger
NGRAM_RIDGE = 2.5  # halves the embedding of a word that occurs in about 40 captions
MAX_IMAGES, MAX_NGRAMS = 20_000, 6_000  # these bound the time and the memory
BIGRAM_WORD_COUNT, MIN_BIGRAM_COUNT = 255, 15
CLUSTER_COUNT, MIN_CLUSTER_SIZE = 750, 4
TEXT_BATCH_SIZE, MAX_BIAS_PAIRS = 2048, 512
SCALE = 12.0  # minimizes the validation loss on Flickr8k, and affects no ranking


class EmbeddedPairs(NamedTuple):
    """The towers' embeddings of N images and their M captions, on the CPU."""

    images: Tensor  # (N, D + S): each embedding, followed by any stem statistics
    texts: Tensor  # (M, D)
    input_ids: Tensor  # (M, L)
    caption_to_image_index: Tensor  # (M,)


@torch.no_grad()
def embed_pairs(clip: CLIP, inputs: ModelInputs, pairs: PairIndex, max_images: int | None = None) -> EmbeddedPairs:
    """Embed a split, or at most `max_images` evenly spaced images of it with their captions."""
    image_count = len(pairs.image_ids)
    image_indices = np.arange(0, image_count, math.ceil(image_count / (max_images or image_count)))
    caption_indices = np.flatnonzero(np.isin(pairs.caption_to_image_index, image_indices))
    batches = np.array_split(image_indices, math.ceil(len(image_indices) / EVAL_BATCH_SIZE))
    with_statistics = type(clip.image_tower) is VisionTransformer  # a subclass may have another forward pass
    images = [
        clip.extract_image_features(inputs.images[batch], run_tower, False, with_statistics).cpu() for batch in batches
    ]
    input_ids = inputs.texts[caption_indices].long()
    texts = [clip.encode_texts(batch).cpu() for batch in input_ids.split(TEXT_BATCH_SIZE)]
    caption_to_image_index = image_indices.searchsorted(pairs.caption_to_image_index[caption_indices])
    return EmbeddedPairs(torch.cat(images), torch.cat(texts), input_ids, torch.from_numpy(caption_to_image_index))


def fit_projections(pairs: EmbeddedPairs, vocab_size: int) -> list[CCAProjection]:
    """Return the projection of the embeddings alone and, if `pairs` has stem statistics, one per ridge with those."""
    bigrams = find_bigrams(pairs.input_ids, vocab_size)
    ngram_ids = CCAProjection(**bigrams).get_ngram_ids(pairs.input_ids)
    ngram_count = max(vocab_size, int(bigrams["bigram_ids"].max()) + 1)
    image_mean, text_mean = pairs.images.mean(0), pairs.texts.mean(0)
    images, texts = pairs.images - image_mean, pairs.texts - text_mean
    embed_dim, image_indices = texts.shape[1], pairs.caption_to_image_index

    # Each caption predicts its image twice: from its n-grams, and from the text tower's embedding.
    ngram_weights, explained_covariance = regress_on_ngrams(ngram_ids, images, image_indices, ngram_count)
    text_sums = texts.new_zeros(len(images), embed_dim).index_add_(0, image_indices, texts)
    text_covariance = _compute_covariance(texts.T @ texts, len(texts), TEXT_RIDGE)
    text_weights = torch.linalg.solve(text_covariance, text_sums.T @ images / len(texts))

    candidates = [(embed_dim, IMAGE_RIDGE)]
    if images.shape[1] > embed_dim:
        candidates += [(images.shape[1], ridge) for ridge in STATISTICS_RIDGES]
    projections, scatter = [], images.T @ images
    for size, ridge in candidates:
        covariance = _compute_covariance(scatter[:size, :size], len(images), ridge)
        # Two dimensions are left for the hubness coordinates.
        correlations, directions = find_canonical_directions(
            covariance, explained_covariance[:size, :size], embed_dim - 2
        )
        projection = CCAProjection(
            **bigrams,
            image_mean=image_mean[:size],
            image_projection=directions * correlations,  # what no caption mentions should not decide a match
            text_mean=text_mean,
            text_projection=text_weights[:, :size] @ directions,
            ngram_embeddings=ngram_weights[:, :size] @ directions,
            scale=torch.tensor(SCALE),
        )
        _fit_hubness(projection, pairs)
        projections.append(projection)
    return projections


def find_canonical_directions(covariance: Tensor, explained_covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest canonical correlations, and their (F, count) directions, which have unit variance."""
    factor = torch.linalg.cholesky(covariance, upper=True)
    whitening = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    eigenvalues, eigenvectors = torch.linalg.eigh(whitening.T @ explained_covariance @ whitening)
    return eigenvalues[-count:].clamp(min=0).sqrt(), whitening @ eigenvectors[:, -count:]


def _compute_covariance(scatter: Tensor, sample_count: int, ridge: float) -> Tensor:
    """Scale `ridge` by each feature's own variance, with a floor for those that are almost constant."""
    variances = scatter.diagonal() / sample_count
    floor = (0.01 * variances.mean()).clamp(min=1e-8)  # a collapsed model has no variance
    return (scatter + (ridge * (variances + floor)).diag()) / sample_count


def _find_most_frequent(ids: Tensor, id_count: int, max_count: int) -> Tensor:
    """Return the `max_count` most frequent of `ids`, excluding the special tokens."""
    frequencies = ids.flatten().bincount(minlength=id_count)
    return FIRST_WORD_ID + frequencies[FIRST_WORD_ID:].argsort(descending=True, stable=True)[:max_count]


def find_bigrams(input_ids: Tensor, vocab_size: int) -> dict[str, Tensor]:
    """Assign ids, starting at `vocab_size`, to the frequent bigrams of frequent words."""
    word_ids = _find_most_frequent(input_ids, vocab_size, BIGRAM_WORD_COUNT)
    word_ranks = torch.zeros(vocab_size, dtype=torch.int32)
    word_ranks[word_ids] = 1 + torch.arange(len(word_ids), dtype=torch.int32)
    ranks, rank_count = word_ranks[input_ids], len(word_ids) + 1
    counts = (ranks[:, :-1] * rank_count + ranks[:, 1:]).flatten().bincount(minlength=rank_count**2)
    is_frequent = counts.view(rank_count, rank_count) >= MIN_BIGRAM_COUNT
    is_frequent[0] = is_frequent[:, 0] = False
    bigram_ids = torch.zeros(rank_count, rank_count, dtype=torch.int32)
    bigram_ids[is_frequent] = vocab_size + torch.arange(int(is_frequent.sum()), dtype=torch.int32)
    return {"word_ranks": word_ranks, "bigram_ids": bigram_ids}


def regress_on_ngrams(
    ngram_ids: Tensor, targets: Tensor, target_indices: Tensor, ngram_count: int
) -> tuple[Tensor, Tensor]:
    """Fit a ridge regression from each caption's n-gram counts, over the root of their sum, to its row of `targets`.

    Returns:
        The (ngram_count, F) weights, and the (F, F) covariance of the (N, F) targets with their predictions.
    """
    fitted_ids = _find_most_frequent(ngram_ids, ngram_count, MAX_NGRAMS)
    columns = torch.full((ngram_count,), len(fitted_ids))  # an extra column absorbs padding and rare n-grams
    columns[fitted_ids] = torch.arange(len(fitted_ids))

    gram, cross_product = NGRAM_RIDGE * torch.eye(len(fitted_ids)), torch.zeros(len(fitted_ids), targets.shape[1])
    for ids, indices in zip(ngram_ids.split(TEXT_BATCH_SIZE), target_indices.split(TEXT_BATCH_SIZE), strict=True):
        counts = torch.zeros(len(ids), len(fitted_ids) + 1).scatter_add_(1, columns[ids], torch.ones(ids.shape))
        features = counts[:, :-1] / counts[:, :-1].sum(1, keepdim=True).clamp(min=1).sqrt()  # (captions, n-grams)
        transposed = features.to_sparse().T
        gram.addmm_(transposed, features)
        cross_product.addmm_(transposed, targets[indices])
    solution = torch.cholesky_solve(cross_product, torch.linalg.cholesky(gram))

    weights = torch.zeros(ngram_count, targets.shape[1])
    weights[fitted_ids] = solution
    return weights, cross_product.T @ solution / len(ngram_ids)


def _fit_hubness(projection: CCAProjection, pairs: EmbeddedPairs) -> None:
    stride = len(pairs.texts) // len(pairs.images)  # about one caption per image is enough
    images = projection.project_images(pairs.images)
    texts = projection.project_texts(pairs.texts[::stride], pairs.input_ids[::stride])
    image_centroids, text_centroids = compute_centroids(images), compute_centroids(texts)
    hubness = [compute_hubness(images, text_centroids).mean(), compute_hubness(texts, image_centroids).mean()]
    projection.register_buffers(
        image_centroids=image_centroids, text_centroids=text_centroids, mean_hubness=torch.stack(hubness)
    )


def compute_centroids(embeddings: Tensor) -> Tensor:
    """Run spherical k-means. Small clusters are dropped, so that no centroid reveals one sample's embedding."""
    centroids = embeddings[:: max(2 * MIN_CLUSTER_SIZE, len(embeddings) // CLUSTER_COUNT)]
    for _ in range(5):
        assignments = (embeddings @ centroids.T).argmax(1)
        centroids = F.normalize(torch.zeros_like(centroids).index_add_(0, assignments, embeddings))
    sizes = assignments.bincount(minlength=len(centroids))
    return centroids[sizes >= min(MIN_CLUSTER_SIZE, int(sizes.max()))]


def fit_logit_bias(projection: CCAProjection, pairs: EmbeddedPairs, batch_size: int) -> None:
    """Set the bias that minimizes the sigmoid loss of `pairs` in batches of `batch_size`."""
    indices = torch.arange(0, len(pairs.texts), math.ceil(len(pairs.texts) / MAX_BIAS_PAIRS))
    images = projection.transform_images(pairs.images[pairs.caption_to_image_index[indices]])
    logits = projection.scale * images @ projection.transform_texts(pairs.texts[indices], pairs.input_ids[indices]).T
    biases = torch.linspace(-2 * SCALE, 0, 97)
    losses = [
        F.softplus(-logits.diagonal() - b).mean() + (batch_size - 1) * F.softplus(logits + b).mean() for b in biases
    ]
    projection.register_buffers(bias=biases[torch.stack(losses).argmin()])


def evaluate_projection(projection: CCAProjection | None, pairs: EmbeddedPairs, index: PairIndex) -> float:
    """Return the recall sum of `pairs`, out of 600, with `projection` or with the towers alone."""
    images, texts = pairs.images[:, : pairs.texts.shape[1]], pairs.texts
    if projection:
        batches = zip(texts.split(TEXT_BATCH_SIZE), pairs.input_ids.split(TEXT_BATCH_SIZE), strict=True)
        images = projection.transform_images(pairs.images)
        texts = torch.cat([projection.transform_texts(*batch) for batch in batches])
    retrieval = Retrieval(images, texts, pairs.caption_to_image_index, index.image_ids, index.caption_ids)
    return 100 * retrieval.compute_recall_sum()
