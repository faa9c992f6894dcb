/* The probes' bucket arithmetic, built for this machine. */
#include <stddef.h>

#include "headers/include/linux/types.h"
#define bpf_pseudo_fd(...) 0
#define GROUP_LEADER_OFFSET 0
#include "buckets.h"

int latency_bucket(u64 value)
{
	return bucket_of(value, LATENCY_SUB_BITS, LATENCY_BUCKETS);
}

int size_bucket(u64 value)
{
	return bucket_of(value, 0, SIZE_BUCKETS);
}
