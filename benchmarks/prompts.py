"""Requests to a chat model: ordinary ones, and ones whose answer repeats their input."""

import random
import re
from pydoc_data.topics import topics

_MANUAL = re.findall(r"(?<!\S)[A-Za-z]+[.,]?(?!\S)", " ".join(topics.values()))
ORDINARY = [
    "Explain how a rainbow forms.",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "What should I think about before adopting a dog?",
    "Describe the causes of the French Revolution.",
]
_NOTICE = (
    "The library on Mill Street will close for repairs from the third of March until the end of "
    "April. During that time, books may be returned to the box beside the town hall, and no fines "
    "will be charged. The reading group will meet in the back room of the bakery, and story hour "
    "moves to the primary school. We thank all our readers for their patience."
)
_CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + price
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)"""
REPETITIVE = [
    f"Repeat the following text exactly.\n\n{_NOTICE}",
    f"Correct the spelling in this text:\n\n{_NOTICE.replace('returned', 'retruned')}",
    f"Rename the function to rank_customers and print the whole code.\n\n```python\n{_CODE}\n```",
]


def passage(rng: random.Random, words: int) -> str:
    """Prose that no cache has seen: a stretch of Python's own manual, from a random place."""
    start = rng.randrange(len(_MANUAL) - words)
    return " ".join(_MANUAL[start : start + words])
