"""Whole numbers in as few bytes as they need (unsigned LEB128), as a file's header and the packets hold them."""

import io


def varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. The eighth says that another byte follows."""
    if number < 128:
        return bytes([number])
    return bytes([(number & 127) | 128]) + varint(number >> 7)


def varint_at(contents: bytes, position: int) -> tuple[int, int]:
    """The number there, and the position after it. Raises ValueError unless it ends within five bytes."""
    source = io.BytesIO(contents[position : position + 5])
    number = read_varint(source)
    end = position + source.tell()
    if end == position or contents[end - 1] >= 128:
        raise ValueError("its header is damaged, or it ends early")
    return number, end


def read_varint(source: io.BytesIO) -> int:
    """The next number, of at most five bytes. Any bytes mean one, and beyond the end of the `source` it is 0."""
    number = 0
    for place in range(5):
        byte = int.from_bytes(source.read(1))
        number |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return number
