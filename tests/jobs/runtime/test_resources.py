"""The size of an actor pool."""

import pytest

from devit_model.errors import UserError
from jobs.runtime.resources import PoolRequest, PoolSize, compute_pool_size, count_actors_per_gpu, count_cores_per_actor


@pytest.mark.parametrize(
    ("resources", "task_count", "gpus", "expected"),
    [
        ({"CPU": 8, "memory": 2**36}, 100, None, PoolSize(8, 1, 0)),
        ({"CPU": 8, "memory": 2**36}, 2, None, PoolSize(2, 4, 0)),
        ({"CPU": 8, "memory": 6 * 2**30}, 100, None, PoolSize(2, 4, 0)),
        ({"CPU": 32, "GPU": 4, "memory": 2**36}, 100, None, PoolSize(4, 2, 1)),
        ({"CPU": 8, "GPU": 2, "memory": 2**36}, 100, 0.25, PoolSize(8, 1, 0.25)),
        ({"CPU": 8, "GPU": 2, "memory": 2**36}, 100, 0.4, PoolSize(4, 2, 0.4)),
        ({"CPU": 8, "GPU": 2, "memory": 2**36}, 100, 0, PoolSize(8, 1, 0)),
    ],
)
def test_pool_fits_the_cluster_resources(resources, task_count, gpus, expected):
    assert compute_pool_size(resources, task_count, None, gpus) == expected


def test_request_above_the_cluster_capacity_is_refused():
    with pytest.raises(UserError, match="only 2 GPUs"):
        compute_pool_size({"CPU": 8, "GPU": 2}, 100, 3)
    with pytest.raises(UserError, match="has no GPUs"):
        compute_pool_size({"CPU": 8}, 100, None, 1)


@pytest.mark.parametrize(
    ("device", "gpus", "expected"),
    [
        ("auto", None, PoolRequest(None, None)),
        ("cpu", None, PoolRequest(None, 0)),
        ("cuda", None, PoolRequest(None, 1)),
        ("cuda", 0.25, PoolRequest(None, 0.25)),
        ("mps", None, PoolRequest(1, 0)),
    ],
)
def test_device_option_determines_the_reservation(device, gpus, expected):
    assert PoolRequest.from_options(device, None, gpus) == expected


@pytest.mark.parametrize(("device", "gpus"), [("cpu", 1), ("cuda", 0), ("mps", 0.5)])
def test_contradictory_device_options_are_refused(device, gpus):
    with pytest.raises(UserError, match=f"--device {device} contradicts"):
        PoolRequest.from_options(device, None, gpus)


def make_gpu_node(gpu_type, cpu_count, gpu_count=1, memory_gib=64):
    return {"CPU": cpu_count, "GPU": gpu_count, "memory": memory_gib * 2**30, f"accelerator_type:{gpu_type}": 1}


@pytest.mark.parametrize(
    ("nodes", "expected_actor_count", "expected_core_count"),
    [
        ([make_gpu_node("H100", 16), {"CPU": 2}], 4, 4),
        ([make_gpu_node("A100-80G", 6, gpu_count=2)], 2, 1),
        ([make_gpu_node("H100", 16, memory_gib=6)], 2, 8),
        ([make_gpu_node("H100", 1)], 1, 1),
        ([make_gpu_node("T4", 8)], 1, 8),
        ([make_gpu_node("H100", 16), make_gpu_node("L4", 4)], 1, 4),
    ],
)
def test_actors_and_threads_follow_from_the_gpu_and_its_node(nodes, expected_actor_count, expected_core_count):
    actor_count = count_actors_per_gpu(nodes)
    assert actor_count == expected_actor_count
    assert count_cores_per_actor(nodes, PoolSize(actor_count, 1, 1 / actor_count)) == expected_core_count


@pytest.mark.parametrize(
    ("device", "workers", "gpus", "expected"),
    [
        ("auto", None, None, True),
        ("cuda", None, None, True),
        ("cuda", 2, None, False),
        ("auto", None, 1, False),
        ("cpu", None, None, False),
    ],
)
def test_gpus_are_shared_only_if_no_option_sizes_the_pool(device, workers, gpus, expected):
    assert PoolRequest.from_options(device, workers, gpus, is_light_model=True).may_share_gpus == expected
