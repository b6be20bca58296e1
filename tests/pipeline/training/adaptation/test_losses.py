"""USR and GMA against hand-computed values. Equation numbers are those of the AATS paper."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from pipeline.training.adaptation.gma import (
    GraphAlignment,
    GraphAttention,
    build_incidence_matrix,
    compute_alignment_loss,
    compute_propagation_matrix,
    compute_sinkhorn_plan,
)
from pipeline.training.adaptation.usr import (
    compute_cluster_centers,
    compute_kl_divergence,
    compute_log_assignments,
    compute_usr_loss,
)


def test_k_means_finds_cluster_centers():
    centers = compute_cluster_centers(tensor([[0.0], [2], [10], [14]]), 2)
    assert sorted(centers.flatten().tolist()) == [1, 12]


def test_eq_2_student_t_assignment():
    # Squared distances of 1 and 4 give kernel values of 1/2 and 1/5.
    assignments = compute_log_assignments(tensor([[1.0]]), tensor([[0.0], [3]])).exp()
    assert_close(assignments, tensor([[5 / 7, 2 / 7]]))


def test_eq_3_is_kl_from_student_to_teacher():
    loss = compute_kl_divergence(tensor([[0.5, 0.5]]).log(), tensor([[0.9, 0.1]]).log())
    assert loss.item() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1))


def test_usr_compares_corresponding_rois_with_fewer_rois_than_classes():
    features = tensor([[0.0], [3]])
    assert compute_usr_loss(features, features, 9).item() == 0
    # The assignments are 10/11 and 1/11, swapped.
    assert compute_usr_loss(features.flip(0), features, 9).item() == pytest.approx(9 / 11 * math.log(10))


def test_eq_4_to_6_attention():
    attention = GraphAttention(1)
    attention.value.weight.data.fill_(2)
    nodes, edge_weights = attention(tensor([[1.0]]), tensor([[0.0], [math.log(3)]]))
    assert_close(edge_weights, tensor([[0, math.log(3)]]))
    assert_close(nodes, tensor([[1 + 0.75 * 2 * math.log(3)]]))


def test_eq_7_hypergraph_propagation():
    incidence = build_incidence_matrix(tensor([[0.0, 5, 1], [5, 0, 2], [1, 2, 0]]), neighbor_count=1)
    assert incidence.T.tolist() == [[1, 1, 0], [1, 1, 0], [0, 1, 1]]
    # The node degrees are 2, 3 and 1, and each hyperedge has degree 2.
    expected = tensor([[1, 2 / 6**0.5, 0], [2 / 6**0.5, 1, 1 / 3**0.5], [0, 1 / 3**0.5, 1]]) / 2
    assert_close(compute_propagation_matrix(incidence), expected)


def test_eq_8_uniform_classifier_costs_log_of_class_count():
    gma = GraphAlignment(4, 5)
    for parameter in gma.classifier[1].parameters():
        parameter.data.zero_()
    node_loss, _ = gma(torch.rand(3, 4), torch.rand(3, 4), tensor([0, 1, 4]))
    assert node_loss.item() == pytest.approx(math.log(5))


def test_eq_9_sinkhorn_plan():
    low_cost_mass = 1 / (1 + math.exp(-1)) / 2
    high_cost_mass = 0.5 - low_cost_mass
    plan = compute_sinkhorn_plan(tensor([[1.0, 0], [0, 1]]), epsilon=1)
    assert_close(plan, tensor([[high_cost_mass, low_cost_mass], [low_cost_mass, high_cost_mass]]))


def test_eq_10_aligns_within_class_and_is_scale_invariant():
    student = torch.eye(2)
    teacher = torch.eye(2).flip(0)
    assert compute_alignment_loss(student, teacher, tensor([0, 0])).item() == pytest.approx(0, abs=1e-6)
    assert compute_alignment_loss(student / 1000, teacher / 1000, tensor([0, 1])).item() == pytest.approx(2)
