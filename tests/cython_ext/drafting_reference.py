"""Slow, obvious versions of the indexes and of `blend`, and helpers to feed the real ones."""

import heapq
import itertools
import math
from array import array

from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.sources.corpus import Corpus

FINGERPRINT = "ab" * 32
VOCAB = 1000
MAX_MATCH, LEVELS, LISTED, LEAD_IN = 256, 3, 8, 4


def ids(tokens):
    return array("i", tokens)


def write_snapshot(path, documents):
    builder = CorpusBuilder(FINGERPRINT, VOCAB)
    for document in documents:
        builder.extend(ids(document))
        builder.end_document()
    builder.write(path)
    return path


def build_corpus(folder, documents):
    return Corpus.open(write_snapshot(folder / "corpus.sam", documents))


def random_text(rng, size, alphabet, like=()):
    """Skewed tokens, mixed with passages copied from `like` and from the text itself."""
    text = []
    while len(text) < size:
        model = rng.choice([text, *like])
        if model and rng.random() < 0.15:
            start = rng.randrange(len(model))
            text += model[start : start + rng.randint(2, 20)]
        else:
            text.append(int(alphabet * rng.random() ** 2))
    return text[:size]


def occurrences(documents, context, longest=MAX_MATCH):
    """For each suffix of `context` that occurs, shortest first: the token after each occurrence, or None."""
    text = [None]
    for document in documents:
        text += [*document, None]
    ends = range(len(text) - 1)
    found = []
    while ends:
        length = len(found)
        found.append([text[end + 1] for end in ends])
        if length == min(longest, len(context)):
            break
        ends = [end for end in ends if text[end - length] == context[-1 - length]]
    return found


def levels(found, total):
    """What `Source.matches` reports. `total(length, following)` is the source's own way to count a match."""
    described = []
    for length in reversed(range(len(found))):
        following = found[length]
        if 0 < length < len(found) - 1 and len(following) == len(found[length + 1]):
            continue
        last = {token: place for place, token in enumerate(following) if token is not None}
        ranked = sorted(last, key=lambda token: (following.count(token), last[token]), reverse=True)
        listed = [(token, following.count(token)) for token in ranked[:LISTED]]
        if listed:
            described.append((length, total(length, following), len(ranked), listed))
        if len(described) == LEVELS:
            break
    return described


def corpus_matches(documents, context):
    return levels(occurrences(documents, context), lambda length, following: len(following) + (length == 0))


def prompt_matches(text, context):
    return levels(occurrences([text], context), lambda _, following: len(following) - following.count(None))


def history_matches(outputs, context, depth):
    found = occurrences(outputs, context, depth - 1) if outputs else []
    described = levels(found, lambda length, following: len(following) - (len(outputs) if length == 0 else 0))
    if described and described[0][0] == depth - 1:
        # The deepest match grows by one for each overlapping path of the trie that the context runs along.
        paths = {tuple(output[start : start + depth]) for output in outputs for start in range(len(output))}
        length = depth - 1
        while length < min(len(context), MAX_MATCH) and tuple(context[-length - 1 :][:depth]) in paths:
            length += 1
        described[0] = (length, *described[0][1:])
    return described


class ReferenceBlend:
    def __init__(self, corpora, depth):
        self.corpora, self.depth, self.outputs = corpora, depth, []
        self.coefficients = [
            [1.01, 1.75, 1.36, -1.47, 0, 0],
            [-1.35, 2.50, 0.42, -0.26, 0, 0],
            [-0.14, 1.86, 0.23, -0.11, 0, 0],
        ]

    def finish(self, text, prompt_length):
        self.outputs.append(text[max(0, prompt_length - LEAD_IN) :])

    def terms(self, text, path):
        """(source, features, weight, each listed token's share) for every level after `text + path`."""
        context = text + path
        matches = [(0, prompt_matches(text, context)), (1, history_matches(self.outputs, context, self.depth))]
        matches += [(2, corpus_matches(documents, context)) for documents in self.corpora]
        terms = []
        for source, described in matches:
            for length, total, distinct, listed in described:
                features = [1, math.log(1 + length), math.log(total), math.log(distinct)]
                features += [length == 0, distinct == 1 and total > 1]
                weight = math.exp(sum(c * f for c, f in zip(self.coefficients[source], features, strict=True)))
                terms.append((source, features, weight, {token: count / total for token, count in listed}))
        return terms

    def children(self, text, path):
        """Each candidate's probability, split by source."""
        terms = self.terms(text, path)
        total = 1 + sum(weight for _, _, weight, _ in terms)
        children = {}
        for source, _, weight, shares in terms:
            for token, share in shares.items():
                children.setdefault(token, [0, 0, 0])[source] += weight * share / total
        return children

    def best_scores(self, text, max_nodes, max_depth):
        order = itertools.count()
        heap, scores = [(-1.0, next(order), [])], []
        while heap and len(scores) <= max_nodes:
            negated, _, path = heapq.heappop(heap)
            scores.append(-negated)
            if len(path) < max_depth:
                for token, parts in self.children(text, path).items():
                    heapq.heappush(heap, (negated * sum(parts), next(order), [*path, token]))
        return scores[1:]

    def learn(self, text, token):
        terms = self.terms(text, [])
        hit = any(token in shares for *_, shares in terms)
        qs = [shares.get(token, 0) if hit else 1 - sum(shares.values()) for *_, shares in terms]
        mass = (not hit) + sum(weight * q for (_, _, weight, _), q in zip(terms, qs, strict=True))
        total = 1 + sum(weight for _, _, weight, _ in terms)
        for (source, features, weight, _), q in zip(terms, qs, strict=True):
            for k, rate in enumerate([0.01, 0.01, 0.001, 0.001, 0.01, 0.01]):
                self.coefficients[source][k] += rate * weight * (q / mass - 1 / total) * features[k]
