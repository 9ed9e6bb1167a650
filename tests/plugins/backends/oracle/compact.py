"""The compact codec in plain Python, for the reference backend."""

from bisect import bisect_right
from functools import cache
from itertools import accumulate

FIRST_CENTRED_TABLE, PLAIN_TOKENS, TABLE_SLOTS = 192, 16, 2048
_WORD = 2**16


def statistics(values: list[int]) -> tuple[int, int, list[int]]:
    """The table choice of one lane, its centre, and its tokens."""
    frames = len(values)
    centre = (sum(values) + frames // 2) // frames
    centred = centre >= PLAIN_TOKENS and 5 * sum(abs(value - centre) for value in values) <= centre * frames
    tokens = [_split(_fold(value, centre) if centred else value)[0] for value in values]
    total = sum(tokens)
    if centred:
        return FIRST_CENTRED_TABLE + total // frames, centre, tokens
    mean = total * 4096 // frames
    octave = mean.bit_length() - 1
    if octave < 2:
        level = mean
    elif octave < 12:
        level = 2 * octave + (mean >> octave - 1 & 1)
    elif octave < 16:
        level = 4 * (octave - 6) + (mean >> octave - 2 & 3)
    else:
        level = 32 + mean // 8192
    variance, usual = sum(token**2 for token in tokens) * frames - total**2, min(total, 8 * frames) * frames
    return 3 * level + (2 * variance > 3 * usual) + (variance > 4 * usual), centre, tokens


def encode(values: list[int], choice: int, centre: int, frequencies: tuple[int, ...]) -> bytes:
    starts, state, words = list(accumulate(frequencies, initial=0)), 0, b""
    for value in reversed(values):
        token, bits, raw = _split(_fold(value, centre) if choice >= FIRST_CENTRED_TABLE else value)
        # Raw bits are a symbol of frequency 1 among 2^bits slots.
        for frequency, start, slots in ((1, raw, 2**bits), (frequencies[token], starts[token], TABLE_SLOTS)):
            if state >= frequency * 2**32 // slots:
                state, word = divmod(state, _WORD)
                words = word.to_bytes(2, "little") + words
            state = state // frequency * slots + state % frequency + start
    prefix = centre.to_bytes(2, "little") if choice >= FIRST_CENTRED_TABLE else b""
    return prefix + state.to_bytes(4, "little").rstrip(b"\0") + words


@cache
def decode(data: bytes, choice: int, frequencies: tuple[int, ...], frames: int) -> list[int]:
    """Raises ValueError if the stream is damaged."""
    starts, prefix = list(accumulate(frequencies, initial=0)), 2 * (choice >= FIRST_CENTRED_TABLE)
    if len(data) < prefix or starts[-1] != TABLE_SLOTS:
        raise ValueError("damaged")
    centre, data = int.from_bytes(data[:prefix], "little"), data[prefix:]
    state_bytes = len(data) if len(data) <= 4 else 4 - len(data) % 2
    state = int.from_bytes(data[:state_bytes], "little")
    words = [int.from_bytes(data[at : at + 2], "little") for at in range(state_bytes, len(data), 2)][::-1]

    def refilled(state: int) -> int:
        return state * _WORD + words.pop() if state < _WORD and words else state

    values = []
    for _ in range(frames):
        quotient, slot = divmod(state, TABLE_SLOTS)
        value = token = bisect_right(starts, slot) - 1
        state = refilled(frequencies[token] * quotient + slot - starts[token])
        if token >= PLAIN_TOKENS:
            state, raw = divmod(state, 2 ** (token // 4 - 2))
            value, state = (4 + token % 4) * 2 ** (token // 4 - 2) + raw, refilled(state)
        values.append(
            (centre + (-(value + 1) // 2 if value % 2 else value // 2)) % _WORD if prefix else value
        )
    if state or words:
        raise ValueError("damaged")
    return values


def _fold(value: int, centre: int) -> int:
    distance = (value - centre + _WORD // 2) % _WORD - _WORD // 2
    return 2 * distance if distance >= 0 else -2 * distance - 1


def _split(value: int) -> tuple[int, int, int]:
    """The token, the number of raw bits, and those bits."""
    if value < PLAIN_TOKENS:
        return value, 0, 0
    bits = value.bit_length() - 3
    return 4 * (bits + 1) + (value >> bits), bits, value % 2**bits
