"""Tests for token estimates and their calibration against upstream token counts."""

import random

from compactd.engine.model.limits import Calibration
from compactd.history.token_estimates import Size, SizedMessages, estimate_messages_size, estimate_text_size
from tests.support.messages import make_filler_text, make_user_message


def test_token_estimate_with_sampling_approximates_full_estimate():
    messages = [
        make_user_message(make_filler_text(random.Random(seed).randrange(1, 900), seed))
        for seed in range(120)
    ]
    message_estimates = [estimate_messages_size([message]).total for message in messages]
    for end in range(1, len(messages)):
        assert abs(estimate_messages_size(messages[:end]).total / sum(message_estimates[:end]) - 1) < 0.03
    for pattern in ("lorem ipsum. ", "0123456789abcdef", "x" * 31 + " "):
        assert (
            abs(
                estimate_text_size(pattern * 100_000).total / estimate_text_size(pattern * 100).total / 1000
                - 1
            )
            < 0.1
        )


def test_calibration_fits_ascii_and_non_ascii_rates_and_ignores_outliers():
    calibration = Calibration()
    draw_integer = random.Random(1).randrange
    for _ in range(12):
        size = Size(draw_integer(20_000), draw_integer(5000), framing=draw_integer(400))
        calibration.observe_usage(size, round(size.ascii * 1.2 + size.non_ascii * 2.5 + size.framing + 300))
    calibration.observe_usage(Size(50_000), 10)
    calibration.observe_usage(Size(50), 10**9)
    assert abs(calibration.estimate_tokens(Size(ascii=10_000)) / 12_300 - 1) < 0.05
    assert abs(calibration.estimate_tokens(Size(non_ascii=10_000)) / 25_300 - 1) < 0.05


def test_sized_messages_equals_full_estimate_after_appends_and_rewinds():
    generator = random.Random(1)
    messages = []
    sized_messages = None
    for seed in range(200):
        retained_count = generator.choice([len(messages)] * 9 + [generator.randint(0, len(messages))])
        text = generator.choice(["", "단어 " * 300, make_filler_text(generator.randrange(1, 3000), seed)])
        messages = [*messages[:retained_count], make_user_message(text)]
        sized_messages = SizedMessages(messages, sized_messages)
        assert sized_messages.size == estimate_messages_size(messages)
