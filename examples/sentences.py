"""Generated sentences of varying length on three topics, for the text examples."""

import random

TOPICS = {
    "food": "soup bread cheese pasta curry salad pancake stew",
    "weather": "storm drizzle frost heatwave blizzard fog thunder breeze",
    "sport": "marathon referee goalkeeper tournament sprint racket penalty stadium",
}
OPENINGS = ["", "Yesterday", "To be honest,", "After a very long week at the office,"]
VERBS = ["talked about", "wrote a note on", "forgot all about", "read about", "asked about"]
ENDINGS = ["", "again", "on the way home", "while the others were still waiting outside"]


def generate(count, seed):
    """Return sentences, and the number of each one's topic."""
    choose = random.Random(seed).choice
    labels = [choose(range(len(TOPICS))) for _ in range(count)]
    nouns = [choose(list(TOPICS.values())[label].split()) for label in labels]
    parts = [(choose(OPENINGS), "we", choose(VERBS), "the", noun, choose(ENDINGS)) for noun in nouns]
    return [" ".join(filter(None, words)) + "." for words in parts], labels
