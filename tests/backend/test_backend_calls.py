"""What `init_process_group("stretto")` promises while nothing fails."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forked_ranks import PATIENCE, free_port, on_ranks
from torch import nn

WAYS = ["ddp", "fsdp2", "hsdp", "tensor_parallel", "pipelining", "checkpoints"]


def total(value, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@pytest.fixture(scope="module")
def plain_run(stretto, tmp_path_factory):
    script = [sys.executable, Path(__file__).with_name("plain_script.py"), *WAYS]
    words = [stretto, "run", "-n4", "--threads=1", "--", *script]
    folder = tmp_path_factory.mktemp("plain")
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("way", WAYS)
def test_an_unchanged_script_matches_one_process(plain_run, way):
    assert plain_run.stdout.count(f" {way} matches") == 4, plain_run.stderr
    assert plain_run.returncode == 0, plain_run.stderr


def calls_that_the_suite_keeps_from_cpus(rank):
    own = torch.arange(6.0) + rank
    shard = torch.empty(2)
    dist.reduce_scatter_tensor(shard, own, dist.ReduceOp.AVG)
    assert shard.tolist() == [2 * rank + 1, 2 * rank + 2]
    dist.reduce_scatter(shard, list(own.chunk(3)), dist._make_nccl_premul_sum(0.5))
    assert shard.tolist() == [3 * rank + 1.5, 3 * rank + 3]
    assert own.tolist() == (torch.arange(6.0) + rank).tolist()

    flags = torch.tensor([1 << rank])
    dist.all_reduce(flags, dist.ReduceOp.BOR)
    assert flags.item() == 7

    rows = torch.empty(3 * rank, 2)
    dist.all_to_all_single(rows, torch.full((3, 2), 1.0 * rank), [rank] * 3, [0, 1, 2])
    assert rows[:, 0].tolist() == sorted([0, 1, 2] * rank)
    parts = [torch.empty(each) for each in range(3)]
    dist.all_gather(parts, torch.full((rank,), 1.0 * rank))
    assert [part.tolist() for part in parts] == [[], [1], [2, 2]]

    whole = torch.empty(3, 6)
    dist.gather_single(own, whole if rank == 1 else None, dst=1)
    assert rank != 1 or whole[:, 0].tolist() == [0, 1, 2]

    # It is never waited for, and its result is read after a later call.
    dist.all_reduce(own, dist.ReduceOp.AVG, async_op=True)
    dist.monitored_barrier()
    assert own.tolist() == [1, 2, 3, 4, 5, 6]

    with torch.inference_mode():
        strided = torch.ones(2, 3).t()
        work = dist.all_reduce(strided, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert strided.eq(3).all()

    ring = [
        dist.P2POp(dist.isend, torch.tensor([rank]), (rank + 1) % 3),
        dist.P2POp(dist.irecv, flags, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert flags.item() == (rank - 1) % 3

    with pytest.raises(dist.DistBackendError, match="5 elements, which is not 3 shards of 2"):
        dist.all_gather_into_tensor(torch.empty(5), shard)
    return total(1)


def test_calls_that_pytorchs_suite_does_not_make_on_cpus(tmp_path):
    assert on_ranks(3, tmp_path, calls_that_the_suite_keeps_from_cpus) == [3] * 3


def gradients_under_ddp(rank):
    def hook(_, bucket):
        def again(first):
            second = dist.all_reduce(first.value()[0], dist.ReduceOp.AVG, async_op=True)
            return second.get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    table = nn.parallel.DistributedDataParallel(nn.Embedding(3, 1, sparse=True))
    table(torch.tensor([0, rank + 1])).sum().backward()
    hooked = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    hooked.register_comm_hook(None, hook)
    hooked(torch.tensor([rank + 1.0])).backward()
    return table.module.weight.grad.to_dense().flatten().tolist(), hooked.module.weight.grad.item()


def test_ddp_takes_sparse_gradients_and_a_hook_that_waits_in_its_callback(tmp_path):
    assert on_ranks(2, tmp_path, gradients_under_ddp) == [([1, 0.5, 0.5], 3)] * 2


def groups_in_any_order(rank):
    twins = [dist.new_group([0, 1, 2]), dist.new_group([0, 1, 2])]
    tensors = [torch.ones(1), torch.ones(2)]
    order = [0, 1] if rank == 0 else [1, 0]
    for work in [dist.all_reduce(tensors[i], group=twins[i], async_op=True) for i in order]:
        work.wait()
    dist.destroy_process_group(twins[0])
    pair = dist.new_group([1, 2])
    return tensors[0].item(), total(1, twins[1]), total(rank, pair) if rank else None


def test_groups_of_the_same_ranks_have_each_their_own_order(tmp_path):
    assert on_ranks(3, tmp_path, groups_in_any_order) == [(3, 3, None), (3, 3, 3), (3, 3, 3)]


def subgroup_of_gloo(rank):
    pair = dist.new_group([1, 2], backend="stretto")
    return total(rank, pair) if rank else None


def test_a_subgroup_of_another_back_end(tmp_path):
    options = {"init": {"backend": "gloo"}, "GLOO_SOCKET_IFNAME": "lo"}
    assert on_ranks(3, tmp_path, subgroup_of_gloo, **options) == [None, 3, 3]


def one_of_two_back_ends(rank):
    assert dist.group.WORLD.name() == "stretto"
    mixed = dist.new_group(backend="cpu:stretto,cuda:gloo")
    assert mixed._get_backend(torch.device("cuda")).name() == "gloo"
    return total(1, mixed)


def test_a_group_may_have_another_back_end_for_gpus(tmp_path):
    assert on_ranks(2, tmp_path, one_of_two_back_ends, GLOO_SOCKET_IFNAME="lo") == [2, 2]


def three_times(rank, method, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    store = dist.FileStore("kept", 2)
    totals = []
    for number in range(3):
        meeting = {
            "env": {},
            "tcp": {"init_method": f"tcp://127.0.0.1:{port}"},
            "file": {"init_method": f"file://{Path.cwd()}/{number}"},
            "store": {"store": store},
        }
        dist.init_process_group("stretto", rank=rank, world_size=2, **meeting[method])
        totals.append(total(number, dist.new_group([0, 1])))
        dist.destroy_process_group()
    threads = [Path(each, "comm").read_text() for each in Path("/proc/self/task").iterdir()]
    return totals, [name for name in threads if name.startswith("stretto")]


@pytest.mark.parametrize("method", ["env", "tcp", "file", "store"])
def test_every_way_to_meet_works_again_after_destroy(tmp_path, method):
    answers = on_ranks(2, tmp_path, three_times, method, free_port(), init=None)
    assert answers == [([0, 2, 4], [])] * 2


def with_gloo_three_times(rank, port):
    totals = []
    for number in range(3):
        dist.init_process_group("stretto", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        if rank == number % 2:
            time.sleep(0.1)  # The other would find this rank's old address.
        totals.append(total(number, dist.new_group(backend="gloo", timeout=timedelta(seconds=20))))
        dist.destroy_process_group()
    return totals


def test_another_back_end_finds_no_keys_of_an_earlier_init(tmp_path):
    options = {"init": None, "GLOO_SOCKET_IFNAME": "lo"}
    assert on_ranks(2, tmp_path, with_gloo_three_times, free_port(), **options) == [[0, 2, 4]] * 2


CALLBACK_AT_EXIT = """
import atexit, time, torch, torch.distributed as dist
def add(): return dist.all_reduce(torch.ones(1), async_op=True).get_future()
def last_words():
    time.sleep(dist.get_rank() / 10)
    print("total", add().then(lambda done: done.value()[0].item()).wait(), flush=True)
    time.sleep(dist.get_rank())
    add().then(lambda _: None)
atexit.register(last_words)
dist.init_process_group("stretto")
"""


def test_callbacks_run_in_exit_handlers_but_not_after_the_interpreter_has_ended(stretto):
    words = [stretto, "run", "-n2", "--", sys.executable, "-c", CALLBACK_AT_EXIT]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout.count("total 2.0")) == (0, 2), result.stderr


def wait_for_exit_of(process):
    deadline = time.monotonic() + PATIENCE
    while Path(f"/proc/{process}").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rank_0_ends_early(rank):
    rest = dist.new_group([1, 2, 3])
    process = torch.tensor([os.getpid()])
    if rank == 0:
        for other in (1, 2, 3):
            dist.send(process, other)
    else:
        dist.recv(process, 0)
    if rank == 2:
        wait_for_exit_of(process.item())
    # Rank 0 has gone by the time that rank 2 takes what it sent.
    word = torch.tensor([7 * (rank == 0)])
    dist.broadcast(word, 0)
    return total(word.item(), rest) if rank else None


def test_the_others_go_on_once_rank_0_has_finished(tmp_path):
    assert on_ranks(4, tmp_path, rank_0_ends_early) == [None, 21, 21, 21]


def beside_an_engine(rank):
    import stretto

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    engine = stretto.wrap(model, optimizer, sharding="fsdp")
    for _ in range(3):
        count = torch.ones(1)
        work = dist.all_reduce(count, async_op=True)
        model(torch.tensor([[rank + 1.0]])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        work.wait()
    return engine.state_dict()["weight"].item(), count.item()


def test_beside_an_engine_in_one_process(tmp_path):
    assert on_ranks(2, tmp_path, beside_an_engine) == [(-4.5, 2)] * 2


def test_a_timeout_of_centuries_is_no_timeout(tmp_path):
    assert on_ranks(2, tmp_path, total, init={"timeout": timedelta(days=365_000)}) == [1, 1]
