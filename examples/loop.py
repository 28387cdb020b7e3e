"""The training loop that every example shares, on one device or under torchrun with DDP or FSDP2."""

import argparse
import copy
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.console
import rich.progress
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict

from stretto.data import LengthBuckets, pad
from stretto.models.block import Block
from stretto.models.devices import resolve_device

Batch = Mapping[str, Any]  # a model's keyword arguments
Epochs = Callable[[int], Iterable[Batch]]  # the batches of an epoch, which may go on for ever
RANK, REPLICAS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FREE_TO_CHANGE = {"output", "device", "restart", "fsdp"}  # when a run is resumed


def parser(description: str | None, name: str, **defaults: Any) -> argparse.ArgumentParser:
    """The shared arguments, with an example's own defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few steps on generated data")
    parser.add_argument("--output", type=Path, default=Path("runs", name), help="for checkpoints, plots and the model")
    parser.add_argument("--restart", action="store_true", help="do not resume from the output's checkpoint")
    parser.add_argument("--device", help="the default is the GPU, if there is one")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model instead of copying it")
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, default=False, help="compute in bf16")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    parser.add_argument("--steps", type=int, default=1000, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=32, help="on each device")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw", help="Muon takes blocks' matrices")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="the peak, between warm-up and cosine decay")
    parser.add_argument("--weight-decay", type=float, default=0.01, help="of matrices")
    parser.add_argument("--clip", type=float, default=1.0, help="the gradient's greatest norm")
    parser.add_argument("--validations", type=int, default=10, help="how many times to validate and save")
    parser.set_defaults(**defaults)
    return parser


def add_encoder(parser: argparse.ArgumentParser, argv: Sequence[str] | None, recipes: Mapping[str, Any]) -> None:
    """An --encoder, whose recipe sets the other arguments' defaults. Call it after adding those."""
    parser.add_argument("--encoder", choices=list(recipes), default="tcn", help="each has its own defaults")
    encoder = parser.parse_args(argv).encoder
    parser.set_defaults(output=parser.get_default("output") / encoder, **recipes[encoder])


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Also seeds torch, so call it before making the model."""
    if parser.parse_args(argv).quick:
        parser.set_defaults(steps=4, batch_size=4, validations=2, output=parser.get_default("output") / "quick")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size, args.validations) < 1:
        parser.error("--steps, --batch-size and --validations must be at least 1")
    args.device = resolve_device(args.device)
    if REPLICAS > 1 and args.device.type == "cuda":
        args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(args.device)
    torch.manual_seed(args.seed)
    return args


def bucketed(
    examples: Sequence[Batch], args: argparse.Namespace, collate: Callable[..., Batch] = pad, by: str | None = None
) -> Epochs:
    """Shuffled batches of examples whose field `by`, or else whose first, is of similar length."""
    if not examples:
        raise SystemExit("A split of the data has no examples")  # the loop would wait for a batch for ever
    buckets = LengthBuckets([len(x[by or next(iter(x))]) for x in examples], args.batch_size, seed=args.seed)

    def epochs(epoch: int) -> Iterator[Batch]:
        buckets.set_epoch(epoch)
        return (collate([examples[index] for index in batch]) for batch in buckets)

    return epochs


def generated(make_batch: Callable[[], Batch]) -> Epochs:
    """Fresh batches without end. Use torch's random numbers: the loop seeds them for each batch."""
    return lambda epoch: (make_batch() for _ in itertools.count())


def draw(items: Tensor, args: argparse.Namespace) -> Tensor:
    """A batch of rows, at random."""
    return items[torch.randint(len(items), (args.batch_size,))]


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}


def report(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def train(model: nn.Module, epochs: Epochs, validate: Callable[[nn.Module], float], args: argparse.Namespace) -> float:
    """Train on `model(**batch).loss`, and leave `model` in eval mode with the weights that validated lowest.

    Returns that value. Running again with the same arguments resumes from the last checkpoint, with the same result.
    """
    trained = _distribute(model.to(args.device), args)
    optimizers = _optimizers(trained, args)
    settings = {name: str(value) for name, value in vars(args).items() if name not in FREE_TO_CHANGE}
    run = _resume(trained, optimizers, settings | {"replicas": str(REPLICAS)}, args)
    batches = _own_batches(epochs, len(run["losses"]), args.seed)
    console, losses, started = rich.console.Console(stderr=True), [], time.perf_counter()
    steps = range(len(run["losses"]), args.steps)
    for step in rich.progress.track(steps, "Training", args.steps, steps.start, console=console, disable=RANK > 0):
        losses.append(_step(trained.train(), optimizers, to_device(next(batches), args.device), step, args))
        if (step + 1) * args.validations // args.steps == step * args.validations // args.steps:
            continue
        run["losses"] += torch.stack(losses).tolist()
        if not math.isfinite(run["losses"][-1]):
            raise FloatingPointError(f"The loss is not finite at step {step + 1}. The last checkpoint is kept")
        with torch.no_grad():
            score = float(validate(getattr(trained, "module", trained).eval()))
        score = math.inf if math.isnan(score) else score
        mean, losses = sum(run["losses"][-len(losses) :]) / len(losses), []
        report(f"step {step + 1}: loss {mean:.4g}, validation {score:.4g}, {time.perf_counter() - started:.0f} s")
        _save(run, trained, optimizers, step + 1, score, args.output)
    best = [run["best"]]
    if REPLICAS > 1:
        dist.broadcast_object_list(best)
    model.load_state_dict(best[0])
    model.eval()
    return min(score for _, score in run["scores"])


def _step(
    model: nn.Module, optimizers: list[torch.optim.Optimizer], batch: Batch, step: int, args: argparse.Namespace
) -> Tensor:
    with torch.autocast(args.device.type, torch.bfloat16, enabled=args.autocast):
        loss: Tensor = model(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), args.clip)
    warm_up = (step + 1) / max(args.steps // 25, 1)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * min(warm_up, 0.5 + 0.5 * math.cos(math.pi * step / args.steps))
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach().float()


def _distribute(model: nn.Module, args: argparse.Namespace) -> nn.Module:
    if REPLICAS == 1:
        return model
    if not dist.is_initialized():
        dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    if not args.fsdp:
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    from torch.distributed.fsdp import fully_shard

    sharded = copy.deepcopy(model)  # the caller's model stays whole
    mesh = dist.device_mesh.init_device_mesh(args.device.type, (REPLICAS,))
    for module in (*(module for module in sharded.modules() if isinstance(module, Block)), sharded):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return sharded


def _optimizers(model: nn.Module, args: argparse.Namespace) -> list[torch.optim.Optimizer]:
    named = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    for_muon = {
        weight: None for name, weight in named if args.optimizer == "muon" and weight.ndim == 2 and ".blocks." in name
    }
    matrices, vectors = ([x for _, x in named if x not in for_muon and (x.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": args.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW([x for x in groups if x["params"]], fused=True)]
    if for_muon:
        optimizers.append(
            torch.optim.Muon(list(for_muon), weight_decay=args.weight_decay, adjust_lr_fn="match_rms_adamw")
        )
    return optimizers


def _own_batches(epochs: Epochs, steps_done: int, seed: int) -> Iterator[Batch]:
    """Every rank walks one stream and takes its turn. A batch and its dropout depend only on its place in it."""
    stream = (batch for epoch in itertools.count() for batch in epochs(epoch))
    for place in itertools.count():
        torch.manual_seed((seed + 1) * 1_000_003 + place)
        batch = next(stream)
        if place % REPLICAS == RANK and place // REPLICAS >= steps_done:
            yield batch


def _resume(
    model: nn.Module, optimizers: list[torch.optim.Optimizer], settings: dict[str, str], args: argparse.Namespace
) -> dict[str, Any]:
    file = args.output / "checkpoint.pt"
    if args.restart or not file.exists():
        return {"settings": settings, "losses": [], "scores": [], "best": None}
    run: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
    if changed := sorted(name for name in settings if settings[name] != run["settings"].get(name)):
        raise SystemExit(f"{file} is of a run with another {', '.join(changed)}. Pass another --output, or --restart")
    options = state_dict.StateDictOptions(full_state_dict=True)
    state_dict.set_state_dict(
        model, optimizers, model_state_dict=run["model"], optim_state_dict=run["optimizers"], options=options
    )
    for optimizer in optimizers:
        optimizer.zero_grad()
    report(f"Resuming after step {len(run['losses'])}")
    return run


def _save(
    run: dict[str, Any],
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    step: int,
    score: float,
    output: Path,
) -> None:
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    run["model"], run["optimizers"] = state_dict.get_state_dict(model, optimizers, options=options)
    if all(score <= earlier for _, earlier in run["scores"]):
        run["best"] = copy.deepcopy(run["model"])
    run["scores"].append((step, score))
    if RANK > 0:
        return
    output.mkdir(parents=True, exist_ok=True)
    with (output / "checkpoint.partial").open("wb") as file:
        torch.save(run, file)
        file.flush()
        os.fsync(file.fileno())
    (output / "checkpoint.partial").replace(output / "checkpoint.pt")  # so a kill leaves the last one whole

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    training, validation = figure.subplots(1, 2)
    training.plot(range(1, step + 1), run["losses"], linewidth=0.5)
    training.set(title="Training loss", xlabel="step", yscale="log")
    validation.plot(*zip(*run["scores"], strict=True), marker="o")
    validation.set(title="Validation", xlabel="step")
    figure.savefig(output / "loss.png")
