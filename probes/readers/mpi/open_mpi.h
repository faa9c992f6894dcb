/* Open MPI's datatypes, communicators and processes. */
#pragma once

#include "readers/mpi/state.h"

#define OMPI_TYPE_PREDEFINED 0x200

/* A topology module's type, and the fields of the record that it points to. Each follows an object's header. */
enum { OMPI_CART = 0x100, OMPI_GRAPH = 0x200, OMPI_DIST_GRAPH = 0x400 };
enum { OMPI_TOPOLOGY_TYPE_AT = 16, OMPI_DIMENSIONS_AT = 16, OMPI_INDEX_AT = 24, OMPI_OUT_DEGREE_AT = 52 };

/* The middle of an ompi_request_t. */
struct ompi_request {
	s32 type;
	u64 status[3];
	u64 complete;
	s32 state;
	u8 persistent;
};

enum { OMPI_COMPLETE = 1, OMPI_REQUEST_NULL = 5 };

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

/* Fills in the address, the context ID and the name of WORK->description. */
INLINE void open_mpi_read_label(struct thread *thread)
{
	WORK->description.address = COMM->handle;
	WORK->description.flags = DESCRIBED_CONTEXT;
	WORK->object = COMM->handle + ABI->name_at;
	read_user(WORK->chunk, 16, COMM->handle + ABI->context_at);
	WORK->description.context = WORK->chunk[0];
	if (ABI->extended_contexts) {
		/* Only a communicator of a session has a first word, or a second beyond 32 bits. */
		WORK->description.context = WORK->chunk[1] + (WORK->chunk[0] + (WORK->chunk[1] >> 32)) * 0x9e3779b1;
		WORK->object = user_word(thread, WORK->object);
	}
	read_user_string(WORK->description.name, COMM_NAME_BYTES, WORK->object);
}

/* Fills in WORK->request for the handle in WORK->key. */
INLINE void open_mpi_read_request(struct thread *thread)
{
	struct ompi_request *request = (void *)WORK->chunk;

	if (read_user(request, sizeof(*request), WORK->key.handle + ABI->complete_at - __builtin_offsetof(struct ompi_request, complete)))
		return;
	request = (void *)WORK->chunk;
	/* The null request has this type, and so has the one that stands for every send that was done at once. */
	WORK->request.active = request->type != OMPI_REQUEST_NULL;
	WORK->request.pending = request->complete != OMPI_COMPLETE;
	WORK->request.transient = !request->persistent;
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
	/* A duplicate of the world shares its group. */
	if (!COMM->inter && user_word(thread, WORK->world + ABI->size_at) == WORK->object) {
		WORK->world_rank = COMM->rank;
		COMM->numbering = NUMBERING_STRIDED;
		COMM->offset = 0;
		COMM->stride = 1;
		return;
	}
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
