"""Drives a grammar's matcher with random tokens, in place of a model."""

import numpy as np

from lorakeet.scheduler.decoding.matcher import Matcher


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def sample(matcher: Matcher, random, weights, end_token, max_tokens=300):
    """Returns the tokens of a whole reply, or None if it is cut short."""
    tokens = []
    while len(tokens) < max_tokens:
        allowed = allowed_tokens(matcher.compute_mask())
        if matcher.is_finished:
            return tokens
        (token,) = random.choices(allowed, [weights[token] for token in allowed])
        if token == end_token:
            return tokens
        tokens.append(token)
        matcher.consume([token])
    return None
