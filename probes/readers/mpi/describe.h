/* Describes a communicator at its first use, so that user space knows it after it is freed or its process has ended. */
#pragma once

#include "readers/description.h"
#include "readers/mpi/handles.h"

#define MEMBERS_AT_ONCE 32
#define DESCRIPTION (&WORK->description)

INLINE struct handle_key *comm_key(struct thread *thread, u64 handle)
{
	WORK->key = (struct handle_key){thread->serial, handle};
	return &WORK->key;
}

/* Its next use describes it anew. */
INLINE void forget_comm(struct thread *thread, u64 handle)
{
	if (ABI->family == FAMILY_MPICH)
		handle = mpich_handle(thread, handle);
	struct handle_key *key = comm_key(thread, handle);

	map_delete(MAP(COMM_OF), key);
}

INLINE void set_comm_id(struct thread *thread, u32 id)
{
	COMM->id = id;
	cached_comm(thread, COMM->index)->id = id;
}

/* Sets COMM->id if the process has used this communicator before. Otherwise it begins the description. */
INLINE void recall_comm(struct thread *thread)
{
	if (!COMM->valid_while)
		return set_comm_id(thread, UNKNOWN_COMM);
	__builtin_memset(DESCRIPTION, 0, sizeof(*DESCRIPTION));
	if (!ABI->context_at)
		DESCRIPTION->flags = WORK->is_world ? DESCRIBED_CONTEXT : 0;
	else if (ABI->family == FAMILY_MPICH)
		mpich_read_label(thread);
	else
		open_mpi_read_label(thread);
	struct handle_key *key = comm_key(thread, COMM->handle);
	struct known_comm *known = map_lookup(MAP(COMM_OF), key);

	if (known && known->context == DESCRIPTION->context)
		return set_comm_id(thread, known->id);
	DESCRIPTION->size = COMM->remote_size + (COMM->inter ? COMM->size : 0);
	DESCRIPTION->flags |= COMM->inter ? DESCRIBED_INTER : 0;
	WORK->member = WORK->members = 0;
	CACHE->phase = PHASE_MEMBERS;
}

INLINE struct run *run_at(struct thread *thread, u64 index)
{
	OPAQUE(index);
	return &DESCRIPTION->members[index < MAX_RUNS ? index : 0];
}

/* False if there is no room. */
INLINE bool add_run(struct thread *thread, s32 first, u32 count, s32 step)
{
	if (DESCRIPTION->runs >= MAX_RUNS)
		return false;
	*run_at(thread, DESCRIPTION->runs++) = (struct run){first, count, step};
	return true;
}

INLINE bool add_member(struct thread *thread, s32 rank)
{
	struct run *run = run_at(thread, DESCRIPTION->runs - 1);

	if (run->count == 1)
		run->step = rank - run->first;
	else if (!run->count || rank != run->first + run->count * run->step)
		return add_run(thread, rank, 1, 1);
	run->count++;
	return true;
}

/* Adds the next few members. False once there are no more, or no more that can be listed. */
INLINE bool list_members(struct thread *thread)
{
	if (WORK->member >= COMM->remote_size) {
		/* An intercommunicator's peers are its remote group. The local one comes second. */
		if (WORK->members >= DESCRIPTION->size)
			return false;
		WORK->member = 0;
		read_local_group(thread);
	}
	if (COMM->numbering == NUMBERING_STRIDED && COMM->block == 1) {
		WORK->members += WORK->member = COMM->remote_size;
		return add_run(thread, COMM->offset, COMM->remote_size, COMM->stride) && WORK->members < DESCRIPTION->size;
	}
#pragma nounroll
	for (int i = 0; i < MEMBERS_AT_ONCE && WORK->member < COMM->remote_size; i++) {
		s32 rank = uncached_world_rank_of(thread, WORK->member);

		if (rank < 0 || !add_member(thread, rank))
			return false;
		WORK->member++;
		WORK->members++;
	}
	return WORK->members < DESCRIPTION->size;
}

/* The same for communicators that are alike, so that a loop which makes and frees one does not fill the table. */
INLINE u32 description_id(struct thread *thread)
{
	/* With only some of its members listed, more is needed to tell it from another. */
	u64 hash = WORK->members < DESCRIPTION->size ? DESCRIPTION->address + COMM->rank : 0;

#pragma nounroll
	for (u64 word = 1; word < sizeof(struct description) / 8; word++) {
		hash = (hash ^ ((u64 *)DESCRIPTION)[word]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 29;
		OPAQUE(hash);
	}
	return hash >> 32 | 2;
}

INLINE void finish_description(struct thread *thread)
{
	COMM->id = description_id(thread);
	bool is_stored = store_description(thread, DESCRIPTION, COMM->id, WORK->members < DESCRIPTION->size);

	set_comm_id(thread, is_stored ? COMM->id : UNKNOWN_COMM);
	WORK->known = (struct known_comm){COMM->id, DESCRIPTION->context};
	struct handle_key *key = comm_key(thread, COMM->handle);

	map_update(MAP(COMM_OF), key, &WORK->known, 0);
}
