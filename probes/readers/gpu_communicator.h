/* Which communicator a GPU collective is on. It is read from the library's own object, so it may be older than the probes. */
#pragma once

#include "readers/common.h"

#define MOST_GPU_RANKS 0x1000000

/* Reads the object at found->address, and leaves its ID in thread->key. False if it is no communicator. */
INLINE bool gpu_identify(struct thread *thread, struct gpu_communicator *found)
{
	struct abi *abi = abi_of(thread);

	if (!abi || !abi->collectives.is_known || read_user(&found->rank, 4, found->address + abi->collectives.rank_at) ||
	    read_user(&found->size, 4, found->address + abi->collectives.size_at))
		return false;
	if (found->rank >= found->size || found->size > MOST_GPU_RANKS)
		return false;
	found->hash = 0;
	if (abi->collectives.has_hash)
		read_user(&found->hash, 8, found->address + abi->collectives.rank_at - 8);
	u64 id = (found->address ^ found->hash) * 0x9e3779b97f4a7c15 + ((u64)found->size << 32 | found->rank);

	thread->key = (struct detail_key){thread->slot, 0, DETAIL_GPU_COMMUNICATOR, id | 1ULL << 63};
	return true;
}

/* Returns the communicator's ID, or 0. It is described at its first use, and stays known after it is destroyed. */
INLINE u64 gpu_communicator_id(struct thread *thread, u64 address, bool is_new)
{
	struct gpu_communicator *found = (void *)&thread->scratch[16];

	found->address = address;
	found->is_new = is_new;
	if (!gpu_identify(thread, found))
		return 0;
	if (map_lookup(MAP(DETAILS), &FRESH(thread)->key))
		return FRESH(thread)->key.id;
	struct abi *abi = abi_of(thread);

	if (!abi || abi->comms_described >= COMMS_OF_A_PROCESS)
		return 0;
	ADD(abi->comms_described, 1);
	return add_detail(thread, &FRESH(thread)->scratch[16]) ? FRESH(thread)->key.id : 0;
}

/* From now on the process's waits for its GPU are waits for other ranks too. */
INLINE void note_gpu_collectives(struct thread *thread)
{
	struct process *process = process_at(thread->slot);

	if (process)
		process->gpu_collectives = true;
}
