/* The MPI reader's working values. They live in the thread's record, to keep the BPF stack small. */
#pragma once

#include "readers/common.h"
#include "readers/mpi.h"
#include "readers/wait.h"

#define CACHED_COMMS 8
#define CACHED_TYPES 8
#define CACHED_PEERS 16
#define CHUNK_WORDS 64

/* How a communicator's ranks become world ranks. */
enum numbering {
	NUMBERING_UNKNOWN,
	NUMBERING_STRIDED, /* offset + rank / block * stride + rank % block */
	NUMBERING_INTS,    /* a table of world ranks */
	NUMBERING_WORDS,   /* the same, in 64 bits */
	NUMBERING_MEMBERS, /* a table of Open MPI's processes, whose job should be `offset` */
};

struct comm {
	u64 handle;
	u64 table;
	u32 valid_while; /* 1 + abi->comms_freed; 0 if it could not be read */
	s32 rank;        /* this and the sizes are -1 where unknown */
	s32 size;
	s32 remote_size;
	s32 offset;
	s32 stride;
	u32 block;
	u32 id; /* of its description; 0 until it has one */
	u8 numbering;
	u8 inter;
	u8 index;
};

/* A long loop is a chain of tail calls, so that the verifier walks its body only once. */
enum phase { PHASE_ENTRY, PHASE_SUM, PHASE_ELEMENTS, PHASE_START, PHASE_MEMBERS, PHASE_LOOK, PHASE_SHARE };

struct mpi_cache {
	struct comm comms[CACHED_COMMS];
	u64 types[CACHED_TYPES]; /* Open MPI's predefined ones: handle << 16 | size */
	u64 peers[CACHED_PEERS]; /* (1 + index of the communicator) << 56 | rank << 28 | world rank */
	u32 comms_read;
	u32 phase;
	u32 rank_map_at; /* MPICH 4: where a communicator has its MPIDI_rank_map_t */
	u32 group_at;    /* MPICH 5: where it has its group */
};

/* What tells how many neighbours a rank sends to. */
struct topology {
	s64 degree; /* that number, or -1 */
	u64 index;  /* or else the `index` array of MPI_Graph_create, or 0 */
};

/* What the library's own object shows of a request. */
struct request_object {
	u8 active; /* see struct waits for this and the next */
	u8 pending;
	u8 transient; /* it is certainly not persistent */
};

/* The wait reader's. The masks are those of struct waits. */
struct waiting {
	u64 changed; /* the handles that differ from the list's */
	u64 counted;
	u64 timed;
	u64 share_ns;
	u64 handle_mask;
	u32 handle_shift;
	u32 listed;
	u32 unlisted;
	u32 next;
	struct wait_settings settings;
	u8 again; /* the call repeats the poll before it */
	u8 is_counted;
};

enum { OWN_RANK, DESTINATION, SOURCE, RANKS };

/* It has copies of all that a call needs, so that the code holds one pointer and spills nothing. */
struct mpi_work {
	u64 arguments[16];
	struct mpi_abi abi;
	struct comm comm;
	struct topology topology;
	struct request result;
	struct handle_key key;
	u64 counts; /* one count, or the rest of an array of counts or of requests */
	u64 types;  /* one type, or the rest of an array of them */
	s64 left;   /* of those arrays */
	s64 elements;
	u64 object;
	u64 world;
	u64 comm_handle; /* of the communicator that is being read, which may be a window's */
	u64 requests_cut_ns;
	struct waiting waiting;
	struct known_comm known;
	s32 member;  /* the next to be listed, of one group */
	u32 members; /* how many have been listed */
	s32 with;    /* the lower half of the call's party */
	s32 ranks[RANKS];
	s32 world_rank;
	u32 valid_while;
	u32 reader;
	struct mpi_settings settings;
	u8 is_world;
	u8 is_new;
	u8 shape;
	struct request_object request;
	u64 chunk[CHUNK_WORDS];
	union {
		struct description description;
		u64 handles[MAX_AWAITED];
	};
};

_Static_assert(sizeof(struct mpi_cache) <= sizeof(((struct thread *)0)->cache), "the thread's cache is too small");
_Static_assert(sizeof(struct mpi_work) <= sizeof(((struct thread *)0)->scratch), "the scratch space is too small");
_Static_assert(sizeof(struct waits) == sizeof(((struct thread *)0)->waits), "the thread's `waits` has another size");

#define WAITS ((struct waits *)FRESH(thread)->waits)
#define CACHE ((struct mpi_cache *)FRESH(thread)->cache)
#define WORK ((struct mpi_work *)FRESH(thread)->scratch)
#define SETTINGS (&WORK->settings)
#define ABI (&WORK->abi)
#define COMM (&WORK->comm)
#define CALL (&WORK->result)
