"""Graph-aware Morphology Alignment (GMA): equations 4 to 10 of the AATS paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_NEIGHBOR_COUNT = 3
_SINKHORN_ITERATIONS = 20
_SINKHORN_EPSILON = 0.1


class GraphAttention(nn.Module):
    """Equations 4 and 5 when a graph attends to itself, and equation 6 when it attends to both graphs.

    The softmax and the residual connection come from standard attention. Without the residual, untrained attention
    gives every node the same value.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Linear(channels, channels, bias=False)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels, bias=False)
        # With identity projections the initial edge weights are feature similarities instead of noise.
        nn.init.eye_(self.query.weight)
        nn.init.eye_(self.key.weight)

    def forward(self, nodes: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Attend from (N, C) `nodes` to (M, C) `context`. Returns the (N, C) new nodes and (N, M) edge weights."""
        edge_weights = self.query(nodes) @ self.key(context).T
        attention = (edge_weights / nodes.shape[1] ** 0.5).softmax(dim=1)
        return nodes + attention @ self.value(context), edge_weights


class GraphAlignment(nn.Module):
    """Builds one graph from the student's RoIs and one from the teacher's, and computes the two GMA losses."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.self_attention = GraphAttention(channels)
        self.cross_attention = GraphAttention(channels)
        self.convolution = nn.Linear(channels, channels)
        self.classifier = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, class_count))

    def forward(self, student_features: Tensor, teacher_features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the node classification loss (eq. 8) and the alignment loss (eq. 10).

        Args:
            student_features: Shape (N, C).
            teacher_features: Shape (N, C), for the same RoIs in the same order.
            labels: Shape (N,), the teacher's class indices.
        """
        if len(labels) == 0:
            # Sums over no RoIs: zeros that are attached to the autograd graph.
            return student_features.sum(), student_features.sum()

        student_normalized = functional.layer_norm(student_features, student_features.shape[1:])
        teacher_normalized = functional.layer_norm(teacher_features, teacher_features.shape[1:])
        student_nodes, student_edges = self.self_attention(student_normalized, student_normalized)
        teacher_nodes, teacher_edges = self.self_attention(teacher_normalized, teacher_normalized)
        all_nodes = torch.cat([student_nodes, teacher_nodes])
        student_graph = self._convolve_hypergraph(student_nodes, student_edges, all_nodes)
        teacher_graph = self._convolve_hypergraph(teacher_nodes, teacher_edges, all_nodes)

        logits = self.classifier(torch.cat([student_graph, teacher_graph]))
        node_loss = functional.cross_entropy(logits, labels.repeat(2))
        return node_loss, compute_alignment_loss(student_graph, teacher_graph, labels)

    def _convolve_hypergraph(self, nodes: Tensor, edge_weights: Tensor, all_nodes: Tensor) -> Tensor:
        """Apply equations 6 and 7."""
        propagation = compute_propagation_matrix(build_incidence_matrix(edge_weights))
        attended_nodes, _ = self.cross_attention(nodes, all_nodes)
        return propagation @ self.convolution(attended_nodes)


def build_incidence_matrix(edge_weights: Tensor, neighbor_count: int = _NEIGHBOR_COUNT) -> Tensor:
    """Build the (node, hyperedge) incidence matrix. Hyperedge j joins node j and its strongest neighbors."""
    weights_with_self_loops = edge_weights.detach().clone().fill_diagonal_(torch.inf)
    member_count = min(neighbor_count + 1, len(edge_weights))
    member_indices = weights_with_self_loops.topk(member_count).indices
    return torch.zeros_like(edge_weights).scatter_(1, member_indices, 1).T


def compute_propagation_matrix(incidence: Tensor) -> Tensor:
    """Compute Dv^-1/2 H De^-1 H^T Dv^-1/2, the hypergraph convolution operator of Feng et al. (2019)."""
    node_degrees = incidence.sum(dim=1, keepdim=True)
    hyperedge_degrees = incidence.sum(dim=0)
    normalized = incidence * node_degrees.rsqrt()
    return normalized / hyperedge_degrees @ normalized.T


def compute_sinkhorn_plan(cost: Tensor, epsilon: float = _SINKHORN_EPSILON) -> Tensor:
    """Compute the entropy-regularized transport plan between two uniform distributions. The plan sums to 1."""
    log_plan = -cost / epsilon
    for _ in range(_SINKHORN_ITERATIONS):
        log_plan = log_plan.log_softmax(dim=0).log_softmax(dim=1)
    return log_plan.exp() / len(cost)


def compute_alignment_loss(student_nodes: Tensor, teacher_nodes: Tensor, labels: Tensor) -> Tensor:
    """Compute equations 9 and 10: the optimal transport cost between the two graphs, within each class.

    Nodes are L2-normalized, because otherwise shrinking all of them would minimize the loss.
    """
    squared_distances = 2 - 2 * functional.normalize(student_nodes) @ functional.normalize(teacher_nodes).T
    is_other_class = labels[:, None] != labels
    plan = compute_sinkhorn_plan(squared_distances.detach().masked_fill(is_other_class, torch.inf))
    return (plan * squared_distances).sum()
