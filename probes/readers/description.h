/* Keeps a communicator's description, so that user space knows it after it is freed or its process has ended. */
#pragma once

#include "readers/common.h"

/* False if the process has too many. Parts that are all zero are left out, and the first is added last. */
INLINE bool store_description(struct thread *thread, struct description *description, u32 id, bool lacks_members)
{
	thread->key = (struct detail_key){thread->slot, 0, DETAIL_COMMUNICATOR, id};
	if (map_lookup(MAP(DETAILS), &FRESH(thread)->key))
		return true;
	struct abi *abi = abi_of(thread);

	if (!abi || abi->comms_described >= COMMS_OF_A_PROCESS)
		return false;
	ADD(abi->comms_described, 1);
#pragma nounroll
	for (s64 part = sizeof(struct description) / sizeof(struct detail) - 1; part >= 0; part--) {
		struct detail *words = (struct detail *)description + part;

		FRESH(thread)->key.function = part;
		if (words->calls | words->total_ns | words->bytes | words->unsized)
			add_detail(thread, words);
	}
	if (lacks_members && (abi = abi_of(thread)))
		ADD(abi->comms_unlisted, 1);
	return true;
}
