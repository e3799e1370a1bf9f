"""Real English to embed: the paragraphs of Python's own help topics, which every installation has."""

import random
import re
from pydoc_data.topics import topics


def passages(count):
    found = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(each for each in found if re.fullmatch(r"[A-Z][^=|]{30,900}\.", each))
    return random.Random(0).sample(prose, count)


def queries(count):
    """The first words of passages, as short as what a search box gets."""
    return [" ".join(each.split()[: 4 + number % 9]) for number, each in enumerate(passages(count))]
