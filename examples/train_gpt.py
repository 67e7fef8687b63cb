"""A language model in the manner of GPT-2 (Radford et al. 2019), on text or on a file of tokens of any size.

    python examples/train_gpt.py --config demo                         # minutes on a CPU; the same command resumes
    python examples/train_gpt.py sample --checkpoint runs/demo/gpt --prompt "The class"
    python examples/train_gpt.py evaluate --checkpoint runs/demo/gpt
    python examples/train_gpt.py --config demo --data-dir book.txt --run-dir runs/book
    python examples/train_gpt.py --data-dir fineweb --dry-run          # GPT-2's smallest size: what will it cost?
    python examples/train_gpt.py --config gpt2-xl --data-dir fineweb --shard --recompute

It shows a loss that is a mean over tokens, data that is read in place, and a network that is split over the ranks.
The manual is docs/scale.md.
"""

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

sys.path.append(str(Path(__file__).resolve().parent.parent))  # finds Quintet from examples/; not needed once installed

from common import EvaluateConfig, InputError, Run, RunConfig, World, generator, option, run_command
from common.checkpoint_file import open_checkpoint
from common.config import Options
from data.made_up.manual import python_manual
from data.tokens import PADDING, TokenFile, read_corpus


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Each field is a flag. A resumed run may change only the `free` ones. The defaults are GPT-2's smallest size."""

    data_dir: Path | None = option(None, "a file or folder: text, or tokens as .bin or .npy", free=True)
    builtin_data: bool = option(False, "use Python's manual if there is no --data-dir", free=True)
    token_bits: int | None = option(None, "size of a token in a .bin file (default: told from the values)")
    vocab_size: int | None = option(None, "kinds of token (default: a usual number that holds the data's)", least=2)
    val_windows: int = option(512, "most windows of held-out tokens that a validation scores", least=1, free=True)

    context: int = option(1024, "tokens in a window", least=1, most=2**20)
    width: int = option(768, "features of each token", least=1, most=2**16)
    layers: int = option(12, "transformer blocks", least=1, most=1024)
    heads: int = option(12, "attention heads in each block", least=1)
    dropout: float = option(0.0, "share of each block's output that is dropped in training", least=0, most=0.9)

    lr: float = option(6e-4, "peak learning rate of AdamW", least=0)
    warmup_steps: int = option(700, "steps over which the learning rate rises", least=1)
    weight_decay: float = option(0.1, "weight decay of the matrices", least=0)

    # New defaults for settings that every script has. They make 10 billion tokens.
    steps: int = 19_000
    global_batch: int = 512
    log_every: int = 10
    eval_every: int = 500
    save_every: int = 500


# Each is a --config, and lists only what differs from the defaults above.
SMALL = {"builtin_data": True, "heads": 4, "lr": 4e-3}
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {  # seconds, for ./run conform
        **SMALL,
        "context": 16,
        "width": 16,
        "layers": 2,
        "val_windows": 20,
        "warmup_steps": 2,
        "steps": 20,
        "global_batch": 12,
    },
    "demo": {**SMALL, "context": 64, "width": 96, "layers": 3, "warmup_steps": 100, "steps": 2500, "global_batch": 24},
    "gpt2-medium": {"width": 1024, "layers": 24, "heads": 16, "lr": 3e-4},
    "gpt2-xl": {"width": 1600, "layers": 48, "heads": 25, "lr": 2e-4},
}


class Block(nn.Module):
    """Causal self-attention and an MLP. Each reads a normalised x, and adds to it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, width) to the same."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))  # (B, T, 3, heads, d)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, T, d)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + self.dropout(self.mlp_out(hidden))


class GPT(nn.Module):
    """Tokens (B, T) to the logits of each one's successor, (B, T, vocab_size)."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        assert cfg.vocab_size is not None
        self.tokens = nn.Embedding(cfg.vocab_size, cfg.width)
        self.positions = nn.Embedding(cfg.context, cfg.width)
        # --shard gathers the weights of one block at a time, and --recompute runs each again. Both find them here.
        self.blocks = nn.ModuleList(Block(cfg.width, cfg.heads, cfg.dropout) for _ in range(cfg.layers))
        self.norm = nn.LayerNorm(cfg.width)

        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:  # 2 x layers outputs add up in x, so those start smaller
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * cfg.layers) if "_out" in name else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """The last layer shares its weights with the tokens' embedding."""
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.linear(self.norm(x), self.tokens.weight)


def token_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy in nats, and how many tokens it is of. Windows differ in that, by their padding."""
    total = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
    return total, (targets != PADDING).sum()


def learning_rate(cfg: Config, step: int) -> float:
    """A linear warm-up, and a cosine decay to a tenth."""
    decay = 0.55 + 0.45 * math.cos(math.pi * step / cfg.steps)
    return cfg.lr * min(step / cfg.warmup_steps, decay)


def train(cfg: Config, world: World) -> None:
    """Train the model, or go on training it."""
    if cfg.width % cfg.heads:
        raise InputError(f"--heads {cfg.heads} must divide --width {cfg.width}")
    if cfg.data_dir is None and not cfg.builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    corpus = read_corpus(cfg.data_dir or python_manual(), cfg.token_bits)
    cfg = replace(cfg, vocab_size=cfg.vocab_size or corpus.likely_vocab_size())
    train_set = TokenFile(corpus.train, cfg.context, random_crops=True, vocab_size=cfg.vocab_size)
    val_set = TokenFile(corpus.val, cfg.context, random_crops=False, vocab_size=cfg.vocab_size)
    cfg = cfg.resolved(len(train_set), world.size)  # turns --epochs into steps
    world.print(f"{train_set.tokens:,} tokens to train on and {val_set.tokens:,} held out, of {cfg.vocab_size:,} kinds")

    net = GPT(cfg).to(world.device)
    matrices = [parameter for parameter in net.parameters() if parameter.ndim == 2]
    norms = [parameter for parameter in net.parameters() if parameter.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=cfg.weight_decay, fused=True)

    metadata = {"is_text": corpus.is_text, "the checksum of the held-out tokens": val_set.fingerprint}
    run = Run(cfg, world, metadata, net=net, optimizer=optimizer)
    model = run.data_parallel(net)  # DDP; or with --shard, each rank keeps only a part of every weight

    for step, micro_batches in run.batches(train_set):
        lr = learning_rate(cfg, step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        for inputs, targets in micro_batches:  # each (B, context); as many parts as the memory asks for
            with world.autocast():
                logits = model(inputs)
            total, count = token_loss(logits, targets)
            run.backward(total, count=count)  # the gradient of the mean over all ranks' and micro-batches' tokens
            run.log_ratio(loss=(total, count))
            run.log_sum(tokens=count)

        grad_norm = run.step(optimizer, max_norm=1.0)
        run.log(grad_norm=grad_norm, lr=lr)

        if cfg.due(step, cfg.eval_every):  # in such a step `net` has its whole weights, also with --shard
            net.eval()
            windows = Subset(val_set, range(0, len(val_set), math.ceil(len(val_set) / cfg.val_windows)))
            batch_size = cfg.micro_batch or math.ceil(cfg.global_batch / world.size)
            run.log(val_loss=mean_loss(net, windows, batch_size, cfg.workers, world))
            if corpus.is_text and world.is_main:
                run.log(sample=as_text(continuation(net, list(b"\n"), 60, 0.8, cfg.seed, world)))
            net.train()

        run.save_if_due(lowest="val_loss")  # in every step: after Ctrl-C or a signal, it saves and exits


@torch.no_grad()
def mean_loss(net: GPT, windows: Dataset, batch_size: int, workers: int | None, world: World) -> float:
    """In nats per token. The ranks share the work."""
    sums = torch.zeros(2, dtype=torch.float64)
    for inputs, targets in world.batches(windows, batch_size, workers):
        with world.autocast():
            logits = net(inputs)
        sums += torch.stack(token_loss(logits, targets)).cpu()
    total, count = world.sum(sums).tolist()
    return total / count


@torch.no_grad()
def continuation(net: GPT, prompt: list[int], count: int, temperature: float, seed: int, world: World) -> list[int]:
    """`count` more tokens, drawn one at a time."""
    tokens = list(prompt)
    rng = generator(seed, "continuation")
    for _ in range(count):
        window = torch.tensor([tokens[-net.positions.num_embeddings :]], device=world.device)
        with world.autocast():
            logits = net(window)[0, -1]
        chances = (logits.float().cpu() / temperature).softmax(dim=0)
        tokens.append(int(torch.multinomial(chances, 1, generator=rng)))
    return tokens[len(prompt) :]


def as_text(tokens: list[int]) -> str:
    """For a model of bytes. What is no printable character becomes a question mark."""
    text = bytes(token % 256 for token in tokens).decode(errors="replace")
    return "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score a checkpoint on its held-out tokens, or on all of another --data-dir."""
    saved = cfg.load_checkpoint(Config, world)
    trained = saved.config
    corpus = read_corpus(cfg.data_dir or trained.data_dir or python_manual(), trained.token_bits)
    stretches = corpus.to_score(saved.metadata["the checksum of the held-out tokens"])
    windows = TokenFile(stretches, trained.context, random_crops=False, vocab_size=trained.vocab_size)
    world.print(f"{windows.tokens:,} tokens to score, {world}")
    if cfg.dry_run:
        return

    net = GPT(trained).to(world.device).eval()
    net.load_state_dict(saved.state["net"])
    batch_size = min(cfg.batch_size, trained.micro_batch or trained.global_batch)
    loss = mean_loss(net, windows, batch_size, cfg.workers, world)
    if world.is_main:
        cfg.write_scores(saved, {"loss": loss, "bits per token": loss / math.log(2)}, tokens=windows.tokens)


@dataclass(frozen=True, kw_only=True)
class SampleConfig(Options):
    """The flags of `sample`."""

    MAIN_FLAGS = "checkpoint prompt count"

    checkpoint: Path = option(Path("runs/demo/gpt"), "a checkpoint, or a run folder: its best, else its last")
    prompt: str | None = option(None, "the text to go on from; for a model of tokens, their numbers")
    count: int = option(400, "tokens to draw", least=1)
    temperature: float = option(0.8, "divides the logits: a lower one is more predictable", least=1e-3)

    def most_ranks(self) -> int:
        """One sequence is drawn."""
        return 1


def sample(cfg: SampleConfig, world: World) -> None:
    """Print what the model writes after a prompt."""
    saved = open_checkpoint(cfg.checkpoint)
    if "is_text" not in saved.metadata:
        raise InputError(f"{saved.path} is no checkpoint of this script")
    net = GPT(Config(**saved.config)).to(world.device).eval()
    net.load_state_dict(saved.state["net"])
    if saved.metadata["is_text"]:
        prompt = list((cfg.prompt or "\n").encode(errors="replace"))
        world.print(as_text(prompt + continuation(net, prompt, cfg.count, cfg.temperature, cfg.seed, world)))
        return
    words = (cfg.prompt or "0").split()
    if not all(word.isdecimal() and int(word) < net.tokens.num_embeddings for word in words):
        raise InputError("this model was trained on tokens, so --prompt must be their numbers, such as '464 3290'")
    tokens = continuation(net, list(map(int, words)), cfg.count, cfg.temperature, cfg.seed, world)
    world.print(" ".join([*words, *map(str, tokens)]))


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    run_command([train, evaluate, sample], PRESETS)


if __name__ == "__main__":
    main()
