/* The datatypes and communicators of MPICH and of what derives from it, such as Intel MPI. */
#pragma once

#include "readers/mpi/state.h"

/* A handle has its pool in bits 30 and 31, its kind in bits 26 to 29, and its place below. */
enum { MPICH_BUILTIN = 1, MPICH_DIRECT, MPICH_INDIRECT };
enum { MPICH_COMM = 1, MPICH_GROUP, MPICH_DATATYPE };

#define MPICH_KIND(handle) ((u32)(handle) >> 26 & 15)
#define MPICH_WORLD 0x44000000
#define MPICH_WORLD_GROUP 0x48000001
#define MPICH_NAME_START 0x4d4d4f435f49504d /* "MPI_COMM" */
#define MPICH_RECEIVE 2 /* a kind of request. A send is 1, and the persistent kinds follow */

/* MPIDI_rank_map_t of the ch4 device, from MPICH 3.3 to 4.3. Of each pair of modes, the odd is within our world. */
enum { MAP_MODE_DIRECT = 1, MAP_MODE_OFFSET = 3, MAP_MODE_STRIDE = 5, MAP_MODE_BLOCKS = 7, MAP_MODE_TABLE = 9 };

struct mpich_rank_map {
	s32 mode, world, size, offset, stride, block;
	u64 shared, table;
};

/* MPIR_Group of MPICH 5. */
struct mpich_group {
	s32 handle, references, size, rank;
	u8 has_table;
	u64 table_or_offset;
	s64 stride;
};

/* MPIR_Attribute */
struct mpich_attribute {
	u64 header, key, next, type, guard, value, second_guard;
};

/* MPIR_Topology */
struct mpich_topology {
	s64 kind;
	s32 nodes, dimensions; /* a grid's; a graph has `nodes` too */
	u64 index;             /* a graph's */
	u64 unused;
	s32 out_degree; /* a distributed graph's */
};

/* The standard ABI's handles below this one are predefined. The others point to an object that starts with MPICH's. */
#define STANDARD_FIRST_POINTER 0x1000
#define STANDARD_WORLD 0x101
#define STANDARD_SELF 0x102
#define STANDARD_FIRST_TYPE 0x200
#define STANDARD_TYPES 0x200

#define MAX_ATTRIBUTES 16

/* MPICH's own handle for the one that the program passed. */
INLINE u32 mpich_handle(struct thread *thread, u64 handle)
{
	if (!ABI->standard_abi)
		return handle;
	if (handle == STANDARD_WORLD || handle == STANDARD_SELF)
		return MPICH_WORLD + handle - STANDARD_WORLD;
	if (handle - STANDARD_FIRST_TYPE < STANDARD_TYPES)
		handle = ABI->predefined_types + 4 * (handle - STANDARD_FIRST_TYPE);
	return handle < STANDARD_FIRST_POINTER ? 0 : user_int(thread, handle);
}

INLINE u64 mpich_world(struct thread *thread)
{
	return ABI->comms.builtin_in_got ? user_word(thread, ABI->comms.builtin) : ABI->comms.builtin;
}

/* The object's address, or 0. Its first three words, of which the first must repeat the handle, are in the chunk. */
INLINE u64 mpich_object(struct thread *thread, struct mpich_pool *pool, u32 handle)
{
	u64 base, index = handle & 0x3ffffff;

	if (handle >> 30 == MPICH_INDIRECT) {
		base = pool->blocks_at ? user_word(thread, pool->blocks) + pool->blocks_at : pool->blocks;
		base = user_word(thread, user_word(thread, base) + (index >> 12) * 8);
		index = handle & 0xfff;
	} else {
		base = handle >> 30 == MPICH_DIRECT ? pool->direct : pool->builtin;
		if (handle >> 30 == MPICH_DIRECT ? pool->direct_in_got : pool->builtin_in_got)
			base = user_word(thread, base);
	}
	WORK->object = base + index * pool->stride;
	read_user(WORK->chunk, 24, WORK->object);
	return (u32)WORK->chunk[0] == handle ? WORK->object : 0;
}

/* Negative for unknown. */
INLINE s64 mpich_type_size(struct thread *thread, u32 handle)
{
	if (MPICH_KIND(handle) != MPICH_DATATYPE)
		return -1;
	if (handle >> 30 == MPICH_BUILTIN)
		return handle >> 8 & 0xff;
	if (!ABI->type_size_at || !mpich_object(thread, &ABI->types, handle))
		return -1;
	return ABI->type_size_at == 8 ? WORK->chunk[1] : WORK->chunk[2];
}

/*
 * No getter shows how ranks map to the world's, so look for what two communicators must hold: MPICH 5's world points
 * to the world group near its start, and earlier versions end with a map, which in MPI_COMM_SELF is "our rank onwards".
 */
INLINE void mpich_find_numbering(struct thread *thread)
{
#pragma nounroll
	for (u32 at = 8; at < 128; at += 8) {
		if (user_int(thread, user_word(thread, WORK->world + at)) == MPICH_WORLD_GROUP) {
			CACHE->group_at = at;
			return;
		}
	}
	WORK->object = ABI->comms.stride;
#pragma nounroll
	for (int i = 0; i < 48; i++) {
		WORK->object -= 8;
		read_user(WORK->chunk, 16, WORK->world + ABI->comms.stride + WORK->object);
		if (WORK->chunk[0] == MAP_MODE_OFFSET && WORK->chunk[1] == ((u64)WORK->world_rank << 32 | 1))
			break;
	}
	if (WORK->chunk[0] == MAP_MODE_OFFSET && user_word(thread, WORK->world + WORK->object) == MAP_MODE_DIRECT)
		CACHE->rank_map_at = WORK->object;
}

INLINE void mpich_read_rank_map(struct thread *thread)
{
	struct mpich_rank_map *map = (void *)WORK->chunk;

	if (read_user(map, sizeof(*map), COMM->table + CACHE->rank_map_at) || map->world || map->size != COMM->remote_size)
		return;
	/* With world 0, the even modes mean the same as the odd. */
	s32 mode = map->mode | 1;

	COMM->table = map->table;
	COMM->offset = mode == MAP_MODE_DIRECT ? 0 : map->offset;
	COMM->stride = mode >= MAP_MODE_STRIDE ? map->stride : 1;
	COMM->block = mode == MAP_MODE_BLOCKS ? map->block : 1;
	if ((u32)mode <= MAP_MODE_TABLE)
		COMM->numbering = mode == MAP_MODE_TABLE ? NUMBERING_INTS : NUMBERING_STRIDED;
}

INLINE void mpich_read_group(struct thread *thread)
{
	struct mpich_group *group = (void *)WORK->chunk;
	/* The remote group follows the remote size. */
	u64 at = COMM->inter ? (ABI->remote_at + 11) & ~7 : CACHE->group_at;

	read_user(group, sizeof(*group), user_word(thread, COMM->table + at));
	if (MPICH_KIND(group->handle) != MPICH_GROUP || group->size != COMM->remote_size)
		return;
	COMM->offset = group->table_or_offset;
	COMM->stride = group->stride;
	/* The upper half of a process's number names its world, and ours is 0. */
	if (group->has_table) {
		COMM->table = group->table_or_offset;
		COMM->numbering = NUMBERING_WORDS;
	} else if (!(group->table_or_offset >> 31) && COMM->stride == group->stride) {
		COMM->numbering = NUMBERING_STRIDED;
	}
}

/* The handle of the window's own communicator, or 0. */
INLINE u32 mpich_window_comm(struct thread *thread, u32 window)
{
	if (!ABI->window_ranks_at || !mpich_object(thread, &ABI->windows, window))
		return 0;
	return user_int(thread, user_word(thread, WORK->object + ABI->window_ranks_at));
}

/* Fills in WORK->topology for the communicator that has just been resolved. */
INLINE void mpich_read_topology(struct thread *thread)
{
	if (!mpich_object(thread, &ABI->comms, COMM->handle))
		return;
	WORK->comm_handle = user_int(thread, ABI->topology_key);
	((struct mpich_attribute *)WORK->chunk)->next = user_word(thread, WORK->object + ABI->topology_at);
#pragma nounroll
	for (int i = 0;; i++) {
		struct mpich_attribute *attribute = (void *)WORK->chunk;

		if (i == MAX_ATTRIBUTES || read_user(attribute, sizeof(*attribute), attribute->next))
			return;
		if (user_int(thread, ((struct mpich_attribute *)WORK->chunk)->key) == (s32)WORK->comm_handle)
			break;
	}
	struct mpich_attribute *attribute = (void *)WORK->chunk;

	if (attribute->guard || attribute->second_guard || read_user(attribute, sizeof(struct mpich_topology), attribute->value))
		return;
	struct mpich_topology *topology = (void *)WORK->chunk;
	/* The kind is MPI_GRAPH, MPI_CART or MPI_DIST_GRAPH, whose values the standard ABI changes. */
	s32 kind = topology->kind;

	if (kind == 3 || kind == 213)
		WORK->topology.degree = topology->out_degree;
	else if (topology->nodes != COMM->size)
		return;
	else if (kind == 2 || kind == 211)
		WORK->topology.degree = 2 * topology->dimensions;
	else if (kind == 1 || kind == 212)
		WORK->topology.index = topology->index;
}

/*
 * Fills in the address, the context ID and the name of WORK->description. MPI_COMM_SELF shows how wide the two context
 * IDs are, and whether the name is where we expect it.
 */
INLINE void mpich_read_label(struct thread *thread)
{
	WORK->description.address = mpich_object(thread, &ABI->comms, COMM->handle);
	WORK->object = mpich_world(thread) + ABI->comms.stride;
	if (user_word(thread, WORK->object + ABI->name_at) == MPICH_NAME_START)
		read_user_string(WORK->description.name, COMM_NAME_BYTES, WORK->description.address + ABI->name_at);
	WORK->chunk[0] = user_word(thread, WORK->object + ABI->context_at - 8);
	u64 found = user_word(thread, WORK->description.address + ABI->context_at - 8), own = WORK->chunk[0];
	u32 sends = found, receives = found >> 32;

	if (own >> 48 && own >> 48 == (u16)(own >> 32)) {
		sends = (u16)receives;
		receives >>= 16;
	} else if (!own || (u32)own != own >> 32) {
		return;
	}
	/* The two sides of an intercommunicator have these the other way round. */
	WORK->description.context = sends < receives ? sends : receives;
	WORK->description.flags = DESCRIBED_CONTEXT;
}

/* Fills in WORK->request for the handle in WORK->key. */
INLINE void mpich_read_request(struct thread *thread)
{
	u32 handle = mpich_handle(thread, WORK->key.handle);

	/* A built-in request stands for every operation that was done at once. */
	WORK->request.active = WORK->request.pending = handle >> 30 >= MPICH_DIRECT;
	if (!WORK->request.active || !ABI->complete_at || !mpich_object(thread, &ABI->requests, handle))
		return;
	/* The chunk has the handle, the kind and the pointer to the count. */
	WORK->request.transient = (u32)WORK->chunk[1] <= MPICH_RECEIVE;
	if (!read_user(WORK->chunk, 4, WORK->chunk[2]))
		WORK->request.pending = (u32)WORK->chunk[0] != 0;
}

INLINE void mpich_read_comm(struct thread *thread)
{
	/* Until the numbering is known, `table` holds the object's address. */
	if (MPICH_KIND(WORK->comm_handle) != MPICH_COMM || !(COMM->table = mpich_object(thread, &ABI->comms, WORK->comm_handle)))
		return;
	COMM->rank = user_int(thread, COMM->table + ABI->rank_at);
	COMM->size = user_int(thread, COMM->table + ABI->size_at);
	COMM->inter = user_int(thread, COMM->table + ABI->kind_at) == ABI->inter_kind;
	COMM->remote_size = COMM->inter ? user_int(thread, COMM->table + ABI->remote_at) : COMM->size;
	if (WORK->comm_handle == MPICH_WORLD)
		return;

	WORK->world = mpich_world(thread);
	WORK->world_rank = user_int(thread, WORK->world + ABI->rank_at);
	if (!CACHE->group_at && !CACHE->rank_map_at)
		mpich_find_numbering(thread);
	if (CACHE->group_at)
		mpich_read_group(thread);
	else if (CACHE->rank_map_at)
		mpich_read_rank_map(thread);
}
