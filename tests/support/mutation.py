"""Mutates valid JSON randomly. `TEST_FUZZ_ROUNDS` sets the number of iterations per test."""

import copy
import os

FUZZ_ROUNDS = int(os.environ.get("TEST_FUZZ_ROUNDS", 100))
# Cumulative probabilities. The remaining mutations copy another value from the same sample.
_DELETE_THRESHOLD = 0.25
_REPLACE_THRESHOLD = 0.8
TYPE_NAMES = (
    "text image document tool_use tool_result thinking compaction system user assistant url content any "
    "tool developer function custom message reasoning function_call function_call_output input_text"
)
REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1.5,
    "",
    " ",
    "\0",
    [],
    {},
    [None],
    [{}],
    [[]],
    {"type": "x"},
    *TYPE_NAMES.split(),
]


def iter_container_keys(value):
    """Yield `(container, key)` for every value nested in `value`."""
    if not isinstance(value, (dict, list)):
        return
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from iter_container_keys(value[key])


def mutate_sample(rng, samples):
    """Return a copy of a random item of `samples`, with one or two values removed or replaced."""
    body = copy.deepcopy(rng.choice(samples))
    for _ in range(rng.choice([1, 1, 2])):
        locations = list(iter_container_keys(body))
        (parent, key), (source, source_key) = rng.choices(locations, k=2)
        action = rng.random()
        if action < _DELETE_THRESHOLD:
            del parent[key]
        elif action < _REPLACE_THRESHOLD:
            parent[key] = copy.deepcopy(rng.choice(REPLACEMENT_VALUES))
        else:
            parent[key] = copy.deepcopy(source[source_key])
    return body
