import pytest
import torch
from torchvision.ops import batched_nms

from devit_model.ops.capacity import use_static_shapes
from devit_model.ops.padding import make_length_mask
from devit_model.ops.suppression import compute_nms_mask, decay_contained_scores, run_lazy_nms

CHUNK_SIZE = 16


@pytest.mark.parametrize("seed", range(20))
def test_lazy_nms_equals_nms_over_all_candidates(seed):
    torch.manual_seed(seed)
    candidate_counts = torch.randint(0, 400, [3])
    max_counts = torch.randint(1, 80, [3])
    top_left = 60 * torch.rand(3, 400, 2)
    boxes = torch.cat([top_left, top_left + 1 + 39 * torch.rand(3, 400, 2)], 2)
    labels = torch.randint(3, (3, 400))
    scores = torch.linspace(1, 0.1, 400) * make_length_mask(candidate_counts, 400)
    actual_boxes, keep_mask = run_lazy_nms(scores, labels, lambda chunk: boxes[:, chunk], max_counts, CHUNK_SIZE)
    for index, (count, max_count) in enumerate(zip(candidate_counts, max_counts, strict=True)):
        expected = batched_nms(boxes[index, :count], scores[index, :count], labels[index, :count], 0.5)[:max_count]
        assert keep_mask[index].nonzero()[:, 0].tolist() == expected.tolist()
        assert torch.equal(actual_boxes[index, expected], boxes[index, expected])


def test_lazy_nms_stops_predicting_boxes_at_the_maximum_count():
    boxes = torch.arange(1000.0)[None, :, None] * 10 + torch.tensor([0, 0, 5, 5])
    scores = torch.ones(1, 1000)
    labels = torch.ones(1, 1000, dtype=torch.long)
    predicted_boxes, _ = run_lazy_nms(scores, labels, lambda chunk: boxes[:, chunk], torch.tensor([20]), CHUNK_SIZE)
    assert predicted_boxes.shape == (1, 20, 4)


def test_score_decays_inside_a_higher_scoring_box_of_the_same_class():
    boxes = torch.tensor([[0.0, 0, 100, 100], [10, 10, 30, 30], [10, 10, 30, 30], [200, 0, 220, 20]])
    scores = decay_contained_scores(boxes, torch.tensor([0.9, 0.5, 0.5, 0.5]), torch.tensor([0, 0, 1, 0]))
    assert scores.tolist() == pytest.approx([0.9, 0.3**0.5 / (1 + 0.3**0.5), 0.5, 0.5])


@pytest.mark.parametrize(("member_score", "is_decayed"), [(0.8, False), (0.4, True)])
def test_crowd_box_decays_only_members_with_much_lower_scores(member_score, is_decayed):
    top_left = 10 * torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0))
    boxes = torch.cat([torch.tensor([[0.0, 0, 50, 50]]), torch.cat([top_left, top_left + 9], 1)])
    scores = torch.tensor([0.82] + [member_score] * 25)
    decayed_scores = decay_contained_scores(boxes, scores, torch.zeros(26, dtype=torch.long))
    assert (decayed_scores[1:] < member_score - 0.01).tolist() == [is_decayed] * 25


@pytest.mark.parametrize("seed", range(5))
def test_static_nms_equals_greedy_nms(seed):
    torch.manual_seed(seed)
    corners = 100 * torch.rand(3, 300, 2)
    boxes = torch.cat([corners, corners + 20 + 20 * torch.rand(3, 300, 2)], 2)
    labels = torch.randint(2, (3, 300))
    valid_mask = torch.rand(3, 300) > 0.1
    with use_static_shapes({}) as overflow_flags:
        actual = compute_nms_mask(boxes, labels, valid_mask)
    assert torch.equal(actual, compute_nms_mask(boxes, labels, valid_mask))
    assert overflow_flags == [False]


def test_static_nms_reports_a_chain_that_is_too_long():
    boxes = torch.tensor([[[3.0 * index, 0, 3 * index + 10, 10] for index in range(100)]])
    with use_static_shapes({}) as overflow_flags:
        compute_nms_mask(boxes, torch.zeros(1, 100), torch.ones(1, 100, dtype=torch.bool))
    assert overflow_flags == [True]
