"""The record in which a GPU's kernels note bad data, for the host to read when the run has ended.

It holds the code of the first fault's message, or 0, and then the numbers in that message.
"""

import zlib

SIZE = 4
NUMBER = "\0"  # stands for each number in a message


def code(message: str) -> int:
    return zlib.crc32(message.encode()) | 1
