/* Open MPI's datatypes, communicators and processes. */
#pragma once

#include "readers/mpi/state.h"

#define OMPI_TYPE_PREDEFINED 0x200

/* A topology module's type, and the fields of the record that it points to. Each follows an object's header. */
enum { OMPI_CART = 0x100, OMPI_GRAPH = 0x200, OMPI_DIST_GRAPH = 0x400 };
enum { OMPI_TOPOLOGY_TYPE_AT = 16, OMPI_DIMENSIONS_AT = 16, OMPI_INDEX_AT = 24, OMPI_OUT_DEGREE_AT = 52 };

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

/* Fills in WORK->topology for the communicator that has just been resolved. */
INLINE void open_mpi_read_topology(struct thread *thread)
{
	WORK->object = user_word(thread, COMM->handle + ABI->topology_at);
	s32 type = user_int(thread, WORK->object + OMPI_TOPOLOGY_TYPE_AT);

	WORK->object = user_word(thread, WORK->object + ABI->topology_record_at);
	if (!WORK->object)
		return;
	if (type == OMPI_CART)
		WORK->topology.degree = 2 * user_int(thread, WORK->object + OMPI_DIMENSIONS_AT);
	else if (type == OMPI_GRAPH)
		WORK->topology.index = user_word(thread, WORK->object + OMPI_INDEX_AT);
	else if (type == OMPI_DIST_GRAPH)
		WORK->topology.degree = user_int(thread, WORK->object + OMPI_OUT_DEGREE_AT);
}

/* Reads a communicator, or a window as if it were one. */
INLINE void open_mpi_read_comm(struct thread *thread)
{
	if (SETTINGS->window) {
		if (!ABI->window_ranks_at)
			return;
		WORK->object = user_word(thread, COMM->handle + ABI->window_ranks_at);
		COMM->size = user_int(thread, WORK->object + ABI->group_size_at);
		/* In a group, our rank follows the size. */
		COMM->rank = user_int(thread, WORK->object + ABI->group_size_at + 4);
	} else {
		WORK->object = user_word(thread, COMM->handle + ABI->size_at);
		COMM->size = user_int(thread, WORK->object + ABI->group_size_at);
		COMM->rank = user_int(thread, COMM->handle + ABI->rank_at);
		/* An intracommunicator's remote group is its local one. */
		COMM->inter = user_word(thread, COMM->handle + ABI->remote_at) != WORK->object;
		WORK->object = FRESH(thread)->word;
	}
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
