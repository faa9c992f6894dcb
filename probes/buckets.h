/* Which bucket a value goes to. This is Scheme.index of ebpf_trace/profile/histogram.py. */
#pragma once

#include "kernel.h"

/* The position of the highest set bit. Free of branches, each of which would double the verifier's work. */
INLINE u64 highest_bit(u64 value)
{
	u64 bit = 0;

#pragma unroll
	for (int step = 32; step; step /= 2) {
		u64 above = value >> step;

		OPAQUE(above);
		u64 shift = (-above >> 63) * step;

		value >>= shift;
		bit += shift;
	}
	return bit;
}

INLINE u64 bucket_of(u64 value, int sub_bits, u64 buckets)
{
	if (!value)
		return 0;
	u64 shift = highest_bit((value - 1) | 1 << sub_bits) - sub_bits;
	u64 index = (shift << sub_bits) + ((value - 1) >> shift) + 1;

	OPAQUE(index);
	return index < buckets ? index : buckets - 1;
}
