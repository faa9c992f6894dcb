/* Open MPI's datatypes, communicators and processes. */
#pragma once

#include "readers/mpi/state.h"

#define OMPI_TYPE_PREDEFINED 0x200

/* Negative for unknown. A derived type is read at each call, as its address can come back as another's. */
INLINE s64 open_mpi_type_size(struct thread *thread, u64 handle)
{
	u64 index = (u32)handle * 0x9e3779b1U >> 29;
	OPAQUE(index);
	u64 *cached = &CACHE->types[index % CACHED_TYPES];

	if (!handle || !ABI->type_size_at)
		return -1;
	if (*cached >> 16 == handle)
		return (u16)*cached;
	WORK->object = handle;
	/* The flags are in the word before the size. */
	if (read_user(WORK->chunk, 16, handle + ABI->type_size_at - 8))
		return -1;
	if (WORK->chunk[0] & OMPI_TYPE_PREDEFINED && WORK->chunk[1] <= 0xffff)
		*cached = WORK->object << 16 | WORK->chunk[1];
	return WORK->chunk[1];
}

/* A group's entry as world rank << 32 | job, or 0. An odd entry is that name itself, packed, until its first use. */
INLINE u64 open_mpi_member_name(struct thread *thread, u64 entry)
{
	if (entry & 1)
		return (entry & ~0xffffULL) | (entry & 0xffff) >> 1;
	return entry ? user_word(thread, entry + ABI->member_name_at) : 0;
}

INLINE void open_mpi_read_comm(struct thread *thread)
{
	WORK->object = user_word(thread, COMM->handle + ABI->size_at);
	COMM->size = user_int(thread, WORK->object + ABI->group_size_at);
	COMM->rank = user_int(thread, COMM->handle + ABI->rank_at);
	/* An intracommunicator's remote group is its local one. */
	COMM->inter = user_word(thread, COMM->handle + ABI->remote_at) != WORK->object;
	WORK->object = FRESH(thread)->word;
	COMM->remote_size = user_int(thread, WORK->object + ABI->group_size_at);
	if (!ABI->group_members_at)
		return;
	COMM->table = user_word(thread, WORK->object + ABI->group_members_at);

	/* Our own entry in the world gives the job, and shows that names are where we look for them. */
	WORK->world_rank = user_int(thread, WORK->world + ABI->rank_at);
	u64 members = user_word(thread, user_word(thread, WORK->world + ABI->size_at) + ABI->group_members_at);
	u64 name = open_mpi_member_name(thread, user_word(thread, members + 8L * WORK->world_rank));

	if (name && name >> 32 == WORK->world_rank) {
		COMM->offset = name;
		COMM->numbering = NUMBERING_MEMBERS;
	}
}
