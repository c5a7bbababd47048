"""Starting ranks, and all that they say to each other. One process is the trivial case.

No gradient flows through any of these functions.
"""

import atexit
import contextlib
import datetime
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# PyTorch would import this later, and its default arguments would then keep the group alive for
# good. Gloo's threads would still be running when Python exits, which now and then aborts a rank.
import torch.distributed.nn
import torch.multiprocessing
from detectron2.utils import comm

from mmcdet.utils.errors import UserError

# Ranks wait this long while one parses captions or scores. A dead peer is noticed at once all the
# same, because its socket closes, and a frozen one when its heartbeat stops.
PATIENCE = datetime.timedelta(hours=48)
STEP_TIME = datetime.timedelta(hours=1)  # for tensors, which also a hung GPU fails to send
HEARTBEAT, SILENCE = datetime.timedelta(seconds=30), datetime.timedelta(minutes=10)
JOINING_TIME = datetime.timedelta(minutes=10)

# Gloo groups for Python objects. Each thread that talks needs one of its own.
_channels: dict[str, Any] = {}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    """Detectron2's launcher sets no variable, but has chosen the device."""
    if not dist.is_initialized():
        return 0
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return int(os.environ.get("LOCAL_RANK", chosen))


def is_main() -> bool:
    return rank() == 0


def choose_device(name: str) -> torch.device:
    """This rank's device for a value of MODEL.DEVICE."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", local_rank() if device.index is None else device.index)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"MODEL.DEVICE {name} cannot be used: {cause}. Try auto.") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def add_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """In place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def start_adding(tensor: torch.Tensor) -> Any:
    """`add_over_ranks` in the background. The result has a `wait`."""
    return dist.all_reduce(tensor, async_op=True)


def copy_from_main(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors if world_size() > 1 else ():
        packed = tensor.detach().contiguous()
        dist.broadcast(packed, src=0)
        tensor.detach().copy_(packed)


def gather[T](value: T, ahead: bool = False) -> list[T]:
    """Every rank's value, on every rank. It travels over the CPU, so no GPU waits for it.

    `ahead` is for the thread that prepares the next step.
    """
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, _channels["ahead" if ahead else "main"])
    return values


def gather_on_main[T](value: T) -> list[T]:
    """Every rank's value on rank 0, and nothing elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if is_main() else []
    dist.gather_object(value, values or None, dst=0, group=_channels["main"])
    return values


def wait_for_all() -> None:
    gather(None)


@contextlib.contextmanager
def one_rank_first() -> Iterator[None]:
    """Rank 0 fills the caches, then each machine's first rank, and then the others read them."""
    turn = 0 if is_main() else 1 if local_rank() == 0 else 2
    for _ in range(turn):
        wait_for_all()
    yield
    for _ in range(2 - turn):
        wait_for_all()


def launch(
    main: Callable[[], None],
    ranks_per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
    is_last_call: bool = True,
) -> None:
    """Run `main` in every rank: those that are there already, or as many as are asked for."""
    if dist.is_initialized():  # by Detectron2's launcher, by the program, or by an earlier call
        _run_in_group(main)
    elif dist.is_torchelastic_launched():
        _run_rank(int(os.environ["LOCAL_RANK"]), main, is_last_call)
    elif ranks_per_machine * num_machines == 1:
        main()
    elif url == "auto" and num_machines > 1:
        raise UserError("Several machines need --dist-url tcp://HOST:PORT, with machine 0's name.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            url = (Path(folder) / "meeting").as_uri() if url == "auto" else url
            arguments = (main, url, ranks_per_machine, num_machines, machine_rank)
            ranks = torch.multiprocessing.spawn(_run_spawned, arguments, ranks_per_machine, False)
            _wait_for(ranks)


def _wait_for(ranks: Any) -> None:
    """Signals to stop are passed on. The ranks would die with this process before saving."""

    def pass_on(*_: Any) -> None:
        for process in ranks.processes:
            process.terminate()

    before = signal.signal(signal.SIGTERM, pass_on), signal.signal(signal.SIGINT, pass_on)
    try:
        while not ranks.join():
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        raise UserError(f"The run has stopped: {error}.") from error
    finally:
        signal.signal(signal.SIGTERM, before[0])
        signal.signal(signal.SIGINT, before[1])


def _run_spawned(
    local: int, main: Callable[[], None], url: str, per_machine: int, machines: int, machine: int
) -> None:
    os.environ.update(LOCAL_RANK=str(local), LOCAL_WORLD_SIZE=str(per_machine))
    torch.set_num_threads(max(torch.get_num_threads() // per_machine, 1))
    size, index = per_machine * machines, machine * per_machine + local
    try:
        store, _, _ = next(dist.rendezvous(url, index, size, timeout=JOINING_TIME))
        store.set(f"joined/{index}", "")
        store.wait([f"joined/{other}" for other in range(size)], JOINING_TIME)
    except (RuntimeError, ValueError) as error:
        sys.exit(
            f"error: the {size} ranks did not meet at {url}: {error} Check --dist-url on each."
        )
    _run_rank(local, main, store=store, rank=index, world_size=size)


def _run_rank(
    local: int, main: Callable[[], None], is_last_call: bool = True, **meeting: Any
) -> None:
    if local < torch.cuda.device_count():
        torch.cuda.set_device(local)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=STEP_TIME, **meeting)
    # Hooks and evaluators talk through Detectron2's `comm`, which takes no group of two backends.
    comm._get_global_gloo_group = lambda: _channels["main"]
    if world_size() % (per_machine := int(os.environ["LOCAL_WORLD_SIZE"])) == 0:
        comm._LOCAL_PROCESS_GROUP = dist.new_subgroups(per_machine, backend="gloo")[0]
    _run_in_group(main)
    if is_last_call:
        _leave()
    else:  # a second group could find the first one's addresses in torchrun's store
        atexit.register(_leave)


def _run_in_group(main: Callable[[], None]) -> None:
    for name, timeout in (("main", PATIENCE), ("ahead", STEP_TIME), ("heartbeat", SILENCE)):
        if name not in _channels:
            _channels[name] = dist.new_group(timeout=timeout, backend="gloo")
    is_ending = threading.Event()
    heart = threading.Thread(target=_beat, args=[is_ending], daemon=True)
    heart.start()
    try:
        main()
        wait_for_all()
    finally:
        is_ending.set()
    heart.join()


def _leave() -> None:
    _channels.clear()
    comm._LOCAL_PROCESS_GROUP = None
    if dist.is_initialized():
        dist.destroy_process_group()


def _beat(is_ending: threading.Event) -> None:
    """Ends the process if another rank falls silent, whatever the main thread is waiting for."""
    while not is_ending.wait(HEARTBEAT.total_seconds()):
        try:
            dist.all_reduce(torch.zeros(1), group=_channels["heartbeat"])
        except RuntimeError:
            if not is_ending.wait(HEARTBEAT.total_seconds()):  # it may have a better message
                print("error: another rank has died or is frozen. Use --resume.", file=sys.stderr)
                os._exit(1)
