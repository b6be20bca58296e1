"""Unsupervised Structure Refinement (USR): equations 2 and 3 of the AATS paper. It has no parameters."""

import warnings

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

_MIN_ROI_COUNT = 2


def compute_usr_loss(student_features: Tensor, teacher_features: Tensor, class_count: int) -> Tensor:
    """Cluster the teacher's RoI features, and penalize differences between the two models' soft assignments.

    Args:
        student_features: Shape (N, C).
        teacher_features: Shape (N, C), for the same RoIs in the same order.
        class_count: The number of clusters, if there are that many RoIs.

    Returns:
        A scalar. With fewer than two RoIs it is zero, but still attached to the autograd graph.
    """
    roi_count = len(teacher_features)
    if roi_count < _MIN_ROI_COUNT:
        return student_features.sum() * 0
    centroids = compute_cluster_centers(teacher_features, min(class_count, roi_count))
    student_log_probabilities = compute_log_assignments(student_features, centroids)
    teacher_log_probabilities = compute_log_assignments(teacher_features, centroids)
    return compute_kl_divergence(student_log_probabilities, teacher_log_probabilities)


def compute_cluster_centers(features: Tensor, cluster_count: int) -> Tensor:
    """Run k-means on (N, C) features, and return the (`cluster_count`, C) centers."""
    finite_features = features.nan_to_num(nan=0, posinf=0, neginf=0).numpy(force=True)
    # Duplicate RoIs give fewer distinct centers than requested, which is harmless here.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kmeans = KMeans(cluster_count, n_init=1, random_state=0).fit(finite_features)
    return torch.from_numpy(kmeans.cluster_centers_).to(features)


def compute_log_assignments(features: Tensor, centroids: Tensor, alpha: float = 1.0) -> Tensor:
    """Compute the log of eq. 2: (N, K) soft assignments under a Student's t kernel with `alpha` degrees of freedom."""
    squared_distances = (features[:, None] - centroids).square().sum(dim=2)
    log_kernel = -(alpha + 1) / 2 * (squared_distances / alpha).log1p()
    return log_kernel.log_softmax(dim=1)


def compute_kl_divergence(student_log_probabilities: Tensor, teacher_log_probabilities: Tensor) -> Tensor:
    """Compute eq. 3, KL(student || teacher), as a mean over RoIs so that its scale is independent of their count."""
    student_probabilities = student_log_probabilities.exp()
    log_ratios = student_log_probabilities - teacher_log_probabilities
    return (student_probabilities * log_ratios).sum(dim=1).mean()
