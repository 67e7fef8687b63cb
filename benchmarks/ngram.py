"""`python -m benchmarks.ngram`: the baseline of the GPT's demo, an interpolated Kneser-Ney model of bytes."""

import math
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import product

from data.made_up.manual import python_manual
from data.tokens import read_corpus

Followers = dict[bytes, Counter[int]]


@lru_cache(1)
def counted(text: bytes, order: int) -> Followers:
    """The bytes that follow each context. After a shorter one, a byte counts once for each context that ends so."""
    followers: Followers = defaultdict(Counter)
    grams = [text[start : start + order] for start in range(len(text) - order + 1)]
    while grams[0]:
        for gram in grams:
            followers[gram[:-1]][gram[-1]] += 1
        grams = [gram[1:] for gram in set(grams)]
    return followers


def bits_per_byte(train: bytes, test: bytes, order: int, discount: float) -> float:
    """Of `test`, under the model of `train`."""
    followers = counted(train, order)
    bits = 0.0
    for place, byte in enumerate(test):
        chance = 1 / 256
        for length in range(min(order, place + 1)):
            seen = followers.get(test[place - length : place])
            if seen:
                chance = (max(seen[byte] - discount, 0) + discount * len(seen) * chance) / seen.total()
        bits -= math.log2(chance)
    return bits / len(test)


def main() -> None:
    """The order and the discount are chosen on the end of the training text."""
    text = python_manual().read_bytes()
    (held_out,) = read_corpus(python_manual()).val
    count = held_out.count
    train, test = text[:-count], text[-count:]
    choices = product((4, 8, 12, 16, 24, 32), (0.8, 0.9, 0.95, 0.98))
    order, discount = min(choices, key=lambda choice: bits_per_byte(train[:-count], train[-count:], *choice))
    print(f"order {order}, discount {discount}: {bits_per_byte(train, test, order, discount):.3f} bits a byte")


if __name__ == "__main__":
    main()
