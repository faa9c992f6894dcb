/* What the readers know of a process's libraries, and what they remember between calls. */
#pragma once

#define TENSOR_TYPES 64

/* PyTorch's objects. An offset is 0 where it is unknown. */
struct tensor_abi {
	u16 elements_at; /* these three are in a tensor */
	u16 type_at;
	u16 storage_at;
	u16 rank_at; /* these four are in a process group */
	u16 size_at;
	u16 description_at;
	u16 backends_at;
	u16 backend_at; /* in the first node of its back ends */
	u16 name_at;    /* in a back end */
	u8 lacks_rank;  /* no launcher says which rank the process is */
	u8 is_known;    /* written last */
	u8 type_bytes[TENSOR_TYPES];
};

enum mpi_family {
	FAMILY_UNKNOWN,
	FAMILY_OPEN_MPI, /* a handle is a pointer */
	FAMILY_MPICH,    /* a handle is an int that names a place in a pool */
};

/* Where MPICH keeps one kind of object. Any address may be 0, for unknown. */
struct mpich_pool {
	u64 builtin;
	u64 direct;
	u64 blocks; /* holds the address of the table of further blocks */
	u32 stride;
	u16 blocks_at; /* if not 0, `blocks` holds the address of a record, which has the table's at this offset */
	u8 builtin_in_got; /* `builtin` holds the array's address */
	u8 direct_in_got;
};

struct mpi_abi {
	u32 family; /* written last */
	s32 proc_null;
	s32 root;
	s32 world_rank; /* from the environment, for a library whose communicators cannot be read; -1 if unknown */
	s32 world_size;
	u32 inter_kind; /* MPICH: the value at `kind_at` in an intercommunicator */
	u64 in_place;
	u64 world_at;         /* Open MPI: holds MPI_COMM_WORLD */
	u64 topology_key;     /* MPICH: holds the key of the attribute that is a communicator's topology */
	u64 predefined_types; /* MPICH with the standard ABI: its own handle for each predefined datatype */
	/* Offsets of fields, or 0 for unknown. In Open MPI, `size_at` and `remote_at` hold groups. */
	u16 type_size_at;
	u16 rank_at;
	u16 size_at;
	u16 remote_at;
	u16 kind_at;
	u16 group_size_at;
	u16 group_members_at;
	u16 member_name_at;
	u16 window_ranks_at;    /* in a window: Open MPI's group, or MPICH's communicator */
	u16 topology_at;        /* in a communicator: Open MPI's topology module, or MPICH's list of attributes */
	u16 topology_record_at; /* in Open MPI's topology module */
	u16 name_at;            /* in a communicator, as is the next */
	u16 context_at;         /* Open MPI's context ID, or the end of MPICH's two */
	u16 complete_at;        /* in a request: Open MPI's flag, or MPICH's pointer to a count of unfinished parts */
	u16 standard_abi;       /* not an offset: the handles are those of MPI 5's standard ABI */
	u16 extended_contexts;  /* nor this: as in Open MPI 5, a context ID has two words, and `name_at` holds a pointer */
	struct mpich_pool comms;
	struct mpich_pool types;
	struct mpich_pool windows;
	struct mpich_pool requests;
};

/* Where one kind of handle to a GPU kernel leads to its name. */
struct name_abi {
	u32 kind; /* what such a handle has at `kind_at`, or 0 for anything */
	u16 kind_at;
	u16 name_at;
	u16 inner_at; /* with `has_inner`, `name_at` holds the address of a record, which has the name's here */
	u8 has_inner;
	u8 is_known; /* written last */
};

/* A communicator of a library of GPU collectives. */
struct collectives_abi {
	u32 rank_at;
	u32 size_at;
	u8 has_hash; /* in the word before the rank */
	u8 is_known; /* written last */
};

/* A process record's `abi`. ebpf_trace/abi/ fills it. */
struct abi {
	u64 comms_freed; /* the kernel's: a freed communicator's handle can come back as another's */
	u64 contexts_use_world_ranks; /* this OpenSHMEM has no teams, which would renumber the PEs */
	u32 shmem_uses; /* the kernel's, as is the next: calls of shmem_init that no shmem_finalize has matched */
	u32 shmem_ended;
	u64 world; /* the kernel's: the size of MPI_COMM_WORLD << 32 | the rank in it, or 0 until it has been read */
	u32 comms_described; /* the kernel's, as is the next: how many of those lack some members */
	u32 comms_unlisted;
	struct tensor_abi tensors;
	u64 saw_init; /* the kernel's: the probes were there before MPI_COMM_WORLD was */
	struct mpi_abi mpi;
	struct name_abi names[2]; /* a function's handle, and a library kernel's */
	struct collectives_abi collectives;
	u32 names_are_wrong; /* the kernel's: a handle did not lead to the name that it was looked up by */
};

/* What is kept of such a communicator, in place of a struct detail. */
struct gpu_communicator {
	u64 address;
	u64 hash;
	u32 rank;
	u32 size;
	u64 is_new; /* the probes saw it being made */
};

struct handle_key {
	u64 serial; /* the process's */
	u64 handle;
};

/* A party is whom an MPI call is with: a communicator's ID << 32 | a world rank, or one of these. */
enum with {
	WITH_UNKNOWN = -1,
	WITH_ANY = -2,    /* MPI_ANY_SOURCE */
	WITH_ALL = -3,    /* a collective */
	WITH_NOBODY = -4, /* MPI_PROC_NULL */
};

#define UNKNOWN_COMM 1
#define UNKNOWN_PARTY ((u64)UNKNOWN_COMM << 32 | (u32)WITH_UNKNOWN)

/* MAP_COMM_OF, by struct handle_key. */
#define MAX_COMM_HANDLES 16384

struct known_comm {
	u32 id;
	u32 context;
};

#define COMMS_OF_A_PROCESS 256
#define MAX_RUNS 22
#define COMM_NAME_BYTES 64

enum described {
	DESCRIBED_CONTEXT = 0x1,
	DESCRIBED_INTER = 0x2,
};

/* World ranks at equal distances. */
struct run {
	s32 first;
	u32 count;
	s32 step;
};

/* A communicator. It is kept in the details table, cut into parts of a detail's size. */
struct description {
	u64 address; /* of the library's object */
	u32 context;
	u32 size;
	u16 flags;
	u16 runs;
	struct run members[MAX_RUNS]; /* in the communicator's order. User space reads those that do not fit */
	u32 unused;
	u8 name[COMM_NAME_BYTES];
};

/* MAP_REQUESTS, by struct handle_key: whom an MPI request is with, and what each start of a persistent one carries. */
#define MAX_REQUESTS 32768

enum request_state { REQUEST_ENDED, REQUEST_STARTED, REQUEST_PERSISTENT };

struct request {
	u64 bytes;
	u64 detail_id;
	u64 party;
	u64 start_ns;
	s32 peer;
	s32 tag;
	u16 flags;
	u16 function;
	u8 detail_kind;
	u8 state;
};

/* MAP_KERNEL_OF, by struct handle_key: a GPU kernel's ID, which is its name's hash or its host stub's address. */
#define MAX_KERNEL_HANDLES 32768
#define KERNEL_IS_NAMED 0x8000000000000000

/* MAP_KERNEL_NAMES, by that hash, so that a job's ranks share one copy. */
#define MAX_KERNEL_NAMES 8192
#define KERNEL_NAME_BYTES 1024
