"""Seeded damage to the headers and sections of an ELF file."""

import random

from elftools.elf.elffile import ELFFile


def damaged_copies(path, count, content=None):
    """`content` is what to damage in place of the file's own bytes, and has the same layout."""
    with path.open("rb") as file:
        parsed = ELFFile(file)
        regions = [(section["sh_offset"], section["sh_size"]) for section in parsed.iter_sections() if section.name]
        regions = [region for region in regions if region[1] > 8]
        regions += [(0, 64), (64, 56 * parsed.num_segments()), (parsed["e_shoff"], 64 * parsed.num_sections())] * 3
    original = content or path.read_bytes()
    for seed in range(count):
        rng = random.Random(seed)
        data = bytearray(original)
        for start, size in rng.sample(regions, rng.randint(1, 4)):
            for _ in range(rng.choice((1, 1, 4, 40))):
                width = rng.choice((1, 2, 4, 8))
                at = (start + rng.randrange(size - width)) // width * width
                value = rng.choice((0, 1, -1, -1 << 8 * width - 1, rng.getrandbits(12), rng.getrandbits(64)))
                data[at : at + width] = (value % (1 << 8 * width)).to_bytes(width, "little")
        yield data
