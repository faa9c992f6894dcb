/* What a datatype or a communicator stands for, in either family of MPI. */
#pragma once

#include "readers/mpi/mpich.h"
#include "readers/mpi/open_mpi.h"

#define RANK_BITS 28

/* Negative for unknown. */
INLINE s64 type_size(struct thread *thread, u64 handle)
{
	if (ABI->family == FAMILY_MPICH)
		return mpich_type_size(thread, mpich_handle(thread, handle));
	return open_mpi_type_size(thread, handle);
}

INLINE u32 handle_bytes(struct thread *thread)
{
	return ABI->family == FAMILY_MPICH && !ABI->standard_abi ? 4 : 8;
}

/* The size of MPI_COMM_WORLD << 32 | our rank in it. 0 before MPI_Init. abi/world.py reads the same from outside. */
INLINE u64 read_world(struct thread *thread)
{
	if (!ABI->rank_at)
		return 0;
	if (ABI->family == FAMILY_MPICH) {
		WORK->world = mpich_world(thread);
		WORK->object = WORK->world + ABI->size_at;
	} else {
		WORK->world = user_word(thread, ABI->world_at);
		WORK->object = user_word(thread, WORK->world + ABI->size_at) + ABI->group_size_at;
	}
	WORK->world_rank = user_int(thread, WORK->world + ABI->rank_at);
	s32 size = user_int(thread, WORK->object);

	return WORK->world_rank >= 0 && WORK->world_rank < size ? (u64)size << 32 | WORK->world_rank : 0;
}

/* How many neighbours this rank sends to, in the communicator that has just been resolved. Negative for unknown. */
INLINE s64 out_degree(struct thread *thread)
{
	WORK->topology = (struct topology){.degree = -1};
	if (!ABI->topology_at)
		return -1;
	if (ABI->family == FAMILY_MPICH)
		mpich_read_topology(thread);
	else
		open_mpi_read_topology(thread);
	if (WORK->topology.index) {
		/* An entry is the number of neighbours of all ranks up to that one. */
		WORK->topology.index += 4L * COMM->rank;
		WORK->topology.degree = user_int(thread, WORK->topology.index);
		if (COMM->rank)
			WORK->topology.degree -= user_int(thread, WORK->topology.index - 4);
	}
	return WORK->topology.degree;
}

INLINE s32 uncached_world_rank_of(struct thread *thread, u32 rank)
{
	if (COMM->numbering == NUMBERING_UNKNOWN)
		return -1;
	if (COMM->numbering == NUMBERING_STRIDED)
		return COMM->offset + rank / COMM->block * COMM->stride + rank % COMM->block;
	u64 bytes = COMM->numbering == NUMBERING_INTS ? 4 : 8;

	FRESH(thread)->word = 0;
	if (read_user(&FRESH(thread)->word, bytes, COMM->table + bytes * rank))
		return -1;
	u64 found = FRESH(thread)->word;
	if (COMM->numbering == NUMBERING_MEMBERS) {
		found = open_mpi_member_name(thread, found);
		if ((s32)found != COMM->offset)
			return -1;
		found >>= 32;
	}
	return found >> RANK_BITS ? -1 : found;
}

/* The world rank of a peer in the communicator. Negative for a wildcard, or where it is unknown. */
INLINE s32 world_rank_of(struct thread *thread, u32 rank)
{
	if ((s32)rank < 0 || (s32)rank >= COMM->remote_size || COMM->numbering == NUMBERING_UNKNOWN)
		return -1;
	u64 index = (rank + 5 * COMM->index) * 0x9e3779b1U >> 28;
	OPAQUE(index);
	u64 *cached = &CACHE->peers[index % CACHED_PEERS];

	WORK->object = (COMM->index + 1ULL) << RANK_BITS | rank;
	if (*cached >> RANK_BITS == WORK->object)
		return *cached % (1 << RANK_BITS);
	s32 found = uncached_world_rank_of(thread, rank);

	if (!((u32)found >> RANK_BITS))
		*cached = WORK->object << RANK_BITS | found;
	return found;
}

/* Has COMM number an intercommunicator's local group, in place of its remote one. */
INLINE void read_local_group(struct thread *thread)
{
	COMM->remote_size = COMM->size;
	COMM->block = 1;
	if (ABI->family == FAMILY_OPEN_MPI) {
		COMM->table = user_word(thread, user_word(thread, COMM->handle + ABI->size_at) + ABI->group_members_at);
		return;
	}
	COMM->numbering = NUMBERING_UNKNOWN;
	COMM->inter = false;
	COMM->table = WORK->description.address;
	if (CACHE->group_at) {
		mpich_read_group(thread);
	} else if (CACHE->rank_map_at) {
		COMM->table += sizeof(struct mpich_rank_map);
		mpich_read_rank_map(thread);
	}
}

INLINE void read_comm(struct thread *thread)
{
	COMM->rank = COMM->size = COMM->remote_size = WORK->world_rank = -1;
	COMM->numbering = NUMBERING_UNKNOWN;
	COMM->inter = false;
	COMM->block = 1;
	COMM->id = 0;
	__builtin_memset(CACHE->peers, 0, sizeof(CACHE->peers));

	WORK->world = ABI->family == FAMILY_MPICH ? MPICH_WORLD : user_word(thread, ABI->world_at);
	WORK->comm_handle = COMM->handle;
	if (SETTINGS->window && ABI->family == FAMILY_MPICH)
		WORK->comm_handle = mpich_window_comm(thread, COMM->handle);
	WORK->is_world = WORK->comm_handle && WORK->comm_handle == WORK->world;
	if (ABI->rank_at && ABI->family == FAMILY_MPICH) {
		mpich_read_comm(thread);
	} else if (ABI->rank_at) {
		open_mpi_read_comm(thread);
	} else if (WORK->is_world) {
		COMM->rank = ABI->world_rank;
		COMM->size = COMM->remote_size = ABI->world_size;
	}

	if (COMM->rank < 0 || COMM->rank >= COMM->size || COMM->remote_size <= 0) {
		COMM->rank = COMM->size = COMM->remote_size = -1;
		COMM->valid_while = 0;
	} else if (WORK->is_world) {
		COMM->numbering = NUMBERING_STRIDED;
		COMM->offset = 0;
		COMM->stride = 1;
	} else if (!COMM->inter) {
		WORK->ranks[OWN_RANK] = COMM->rank;
	}
}

INLINE struct comm *cached_comm(struct thread *thread, u64 index)
{
	OPAQUE(index);
	return &CACHE->comms[index < CACHED_COMMS ? index : 0];
}

/* Fills in the communicator, or the window's, and turns WORK->ranks into world ranks. */
INLINE void resolve_comm(struct thread *thread, u64 handle)
{
	if (ABI->family == FAMILY_MPICH)
		handle = mpich_handle(thread, handle);
	COMM->index = CACHED_COMMS;
#pragma nounroll
	for (u32 i = 0; i < CACHED_COMMS; i++) {
		if (CACHE->comms[i].handle == handle && CACHE->comms[i].valid_while == WORK->valid_while) {
			COMM->index = i;
			break;
		}
	}
	WORK->ranks[OWN_RANK] = -1;
	WORK->is_new = COMM->index == CACHED_COMMS;
	if (WORK->is_new) {
		COMM->handle = handle;
		COMM->index = CACHE->comms_read++ % CACHED_COMMS;
		COMM->valid_while = WORK->valid_while;
		read_comm(thread);
	} else {
		*COMM = *cached_comm(thread, COMM->index);
	}

#pragma nounroll
	for (u64 i = 0; i < RANKS; i++) {
		s32 rank = WORK->ranks[i];
		if (rank < 0)
			continue;
		WORK->ranks[i] = rank = world_rank_of(thread, rank);
		/* A numbering is trusted only if it gives this process its own world rank. */
		if (i == OWN_RANK && rank != WORK->world_rank)
			COMM->numbering = NUMBERING_UNKNOWN;
	}
	if (WORK->is_new)
		*cached_comm(thread, COMM->index) = *COMM;
}
