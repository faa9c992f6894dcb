/*
 * Every record and constant that the kernel and user space share.
 *
 * ebpf_trace/kernel/records.py declares the same for Python. The compiler checks that the two agree on every field's
 * offset and size, and on every constant (layout_checks.c).
 */
#pragma once

#define MAX_FUNCTIONS 8192
#define MAX_ACCOUNTS 4096
#define CHUNK_POINTS 1024 /* these three tables are arrays of arrays, each with this many records */
#define CHUNK_PROCESSES 256
#define CHUNK_ROWS 256
#define SPILLED 0x40000000
#define KNOWN_ROWS 128
#define KNOWN_THREADS 4096
#define MAX_DEPTH 32
#define MAX_REGION_DEPTH 32
#define MAX_PROGRAM_RANGES 32
#define OVERLAPPING_REGIONS 4
#define STINT_KINDS 32
#define STINT_STATES 7 /* the first of the sampler's states */
#define RECENT_POINTS 256
#define HITS_PER_SAMPLE 32 /* on average */
#define WINDOW_UNIT_BITS 8
#define INCOME_BITS 20
#define OVERFLOW_SLOTS 8 /* the first slots have no rows: they take the processes that find no slot, by kind of timing */
#define CALL_COMPARE_AND_SWAP 0x7ca5 /* a helper number that no kernel uses */

/* The bucket schemes of ebpf_trace/profile/histogram.py. */
#define LATENCY_SUB_BITS 3
#define LATENCY_BUCKETS 338
#define SIZE_BUCKETS 43

/* A program names a map by its place here, and the loader puts the descriptor in. */
enum map {
	MAP_CONTROL,      /* struct control */
	MAP_POINTS,       /* point index: struct point */
	MAP_PROCESSES,    /* slot: struct process */
	MAP_THREADS,      /* thread index: struct thread */
	MAP_ROWS,         /* row index: struct row */
	MAP_ROW_OF,       /* slot << 16 | function: 1 + row index */
	MAP_DETAILS,      /* struct detail_key: struct detail */
	MAP_FREE_ROWS,    /* a queue of row indices */
	MAP_FREE_THREADS, /* a queue of thread indices */
	MAP_ENROLMENTS,   /* on a process's first thread: struct enrolment */
	MAP_SAMPLED,      /* job << 32 | function, for each function that the budget samples in a job: struct sampled */
	MAP_THREAD_OF,    /* on each thread: 1 + thread index */
	MAP_HOLDS,        /* on a process's first thread: struct hold */
	MAP_READERS,      /* reader index: its program */
	MAP_ALERTS,       /* a ring of struct alert */
	MAP_TIMELINE,     /* a ring of struct call */
	MAP_REQUESTS,     /* this and the rest are the readers': see readers/abi.h and readers/marker.h */
	MAP_COMM_OF,
	MAP_KERNEL_OF,
	MAP_KERNEL_NAMES,
	MAP_REGION_OF,
	MAP_REGION_NAMES,
	MAP_SAMPLING,     /* this and those up to MAP_LOOKS are the sampler's: see sampler.h */
	MAP_WATCHES,
	MAP_ODDS,
	MAP_SAMPLES_0,
	MAP_SAMPLES_1,
	MAP_SAMPLER_CPU,
	MAP_LOOKS,
	MAP_SPILLED_THREADS, /* an index with SPILLED: struct thread, once MAP_THREADS is full */
	MAP_HOLD_FILTERS,    /* on a process's first thread: struct hold_filter */
	MAP_DULL_FILES,      /* struct dull_files */
};

enum lost {
	LOST_TABLE_FULL,
	LOST_THREADS_FULL,
	LOST_DETAILS_FULL,
	LOST_TOO_DEEP,
	LOST_TIMELINE_FULL,
	LOST_REGIONS_FULL,
	LOST_REASONS,
};

/* A link's cookie is its generation << 32 | role << 24 | point index. Later links have higher generations. */
#define WINDOW_GENERATION 0x80000000 /* set in the generation of a link that exists for one sampling window */

enum role {
	ROLE_SESSION, /* entry and return in one link */
	ROLE_ENTRY,
	ROLE_RETURN,
	ROLE_EXIT,      /* on one of the function's own return instructions */
	ROLE_TAIL_CALL, /* on a jump that leaves the function, to code that has no probes */
	ROLE_SHARED_EXIT, /* these two lie in a function that it tail-calls, so other calls pass them too */
	ROLE_SHARED_TAIL_CALL,
};

/* What the budget allows of one function in one job. */
enum gate {
	GATE_OPEN,   /* every call is recorded */
	GATE_WINDOW, /* the function is sampled, and a sampling window is open */
	GATE_SHUT,   /* the function is sampled, and its probes are coming off */
};

/* What the probes on a sampled function have cost its job. */
struct sampled {
	u64 cost_ns[2]; /* in windows, and between them */
	u64 peak_cost;  /* the highest `window_cost` of a thread that called it */
};

/* The tables whose entries the probes allocate. */
enum table {
	TABLE_THREADS,
	TABLE_ROWS,
	TABLE_DETAILS,
	TABLES,
};

#define NODE_ACCOUNT 0

/* What one job, one user or the whole node holds of each table, and what it has lost. */
struct account {
	u32 taken[TABLES]; /* the probes write this */
	u32 freed[TABLES]; /* user space writes this, as it cannot subtract atomically */
	u64 lost[LOST_REASONS];
};

/* Tells the probes that a process is traced. */
struct enrolment {
	u32 slot; /* 1 + its slot; 0 once it is no longer traced */
	u32 job;  /* the processes with the same number share a budget */
	u32 job_account;
	u32 user_account;
};

enum errors {
	ERRORS_NONE,
	ERRORS_NONZERO,
	ERRORS_NEGATIVE,
	ERRORS_NULL,
	ERRORS_MINUS_ONE, /* of a long or a pointer */
};

enum point_flags {
	POINT_RUNS_USER_CODE = 0x1,
	POINT_INNER = 0x2,        /* not counted when the library calls it directly */
	POINT_BINDING = 0x4,      /* takes its result and arguments from the same function inside it */
	POINT_SIZED = 0x8,
	POINT_SILENT = 0x10,      /* probed for its reader alone */
	POINT_POLL = 0x20,
	POINT_CHEAP = 0x40,       /* does not end a run of polls */
	POINT_AT_EXITS = 0x80,    /* its return address is left alone */
	POINT_UNTIMED = 0x100,    /* its return is never seen */
	POINT_CALLER = 0x200,     /* read the caller at entry */
	POINT_READ_RETURN = 0x400,
	POINT_BODY = 0x800,       /* the body of an OpenMP region */
	POINT_STATUS = 0x1000,    /* a failing result is an error code */
	POINT_MAY_RECURSE = 0x2000,
	POINT_CALLS_BACK = 0x4000, /* what it calls through a pointer is the program's code */
	POINT_COMMUNICATES = 0x8000, /* its library makes ranks, so its time is not the thread's work */
};

/* A probe point: the instruction that stands for one function's entry, in one file. */
struct point {
	u16 function;
	u16 flags;
	u8 sampled; /* in any job */
	u8 errors;
	u8 reader; /* 0 for none */
	u8 exit_result; /* with exit_sp_delta: the result's offset in pt_regs, plus 1 if only its low half counts */
	u32 timing_mask; /* it serves the processes whose flags, under this mask, are `timing` */
	u32 timing;
	u32 lib;   /* one bit */
	u32 hides; /* the libraries whose calls inside this one are not the application's */
	u32 cost_ns;
	s32 benign;
	u64 outer_libs; /* not 0 for a wait for a GPU: the libraries inside whose calls it is no wait of its own */
	u32 sp_delta;   /* how far the stack pointer has gone down between the function's entry and the point */
	u16 exit_sp_delta; /* and at its ROLE_EXIT, which is mostly a `ret` */
	u16 step_ns;    /* what single-stepping the point adds to a call's time */
	s64 text_start; /* the file's code, relative to the point */
	s64 text_end;
	u64 settings[8]; /* the reader's own record */
};

enum frame_flags {
	FRAME_DELEGATE = 0x1, /* the function that the binding below it stands for */
	FRAME_SIZED = 0x2,    /* a reader set `bytes` */
	FRAME_PEER = 0x4,     /* a reader set `peer` to a world rank */
	FRAME_TAG = 0x8,      /* a reader set `tag` */
	FRAME_FAILED = 0x10,
	FRAME_IN_WINDOW = 0x20,
	FRAME_VALUE = 0x40,      /* a reader set `value` */
	FRAME_VALUE_LATE = 0x80, /* it will at return, and then logs the call itself */
	FRAME_PAUSED = 0x100,    /* the program had paused recording: the call shows in flight, and is not counted */
	FRAME_PARTY = 0x200,     /* a reader set `party` */
	FRAME_ROOT = 0x400,      /* `peer` is the world rank of a collective's root */
	FRAME_EXCHANGE = 0x800,  /* it receives from `peer`, and sends to the rank in `detail_id` with `send_tag` */
};

/* What the details table counts for a function, and what its `id` is. */
enum detail_kind {
	DETAIL_NONE,
	DETAIL_CALLER,    /* a return address */
	DETAIL_ERROR,     /* an error code */
	DETAIL_PEER_OUT,  /* a world rank, or all ones where it is unknown */
	DETAIL_PEER_IN,
	DETAIL_DIRECTION, /* of a CUDA copy */
	DETAIL_KERNEL,    /* a GPU kernel */
	DETAIL_PARALLEL,  /* the address of an OpenMP region's body */
	DETAIL_BODY,      /* point index << 32 | thread ID */
	DETAIL_VALUE,     /* a bucket of the size scheme */
	DETAIL_IN_REGION, /* the path of the innermost marked region */
	DETAIL_REGION,    /* a path. This and the next belong to no function, and this one's record is a struct region */
	DETAIL_UNPAIRED,  /* the path of a region that was begun and not ended, or 0 for an end with no beginning */
	DETAIL_PARTY,        /* whom an MPI call was with: see readers/abi.h */
	DETAIL_COMMUNICATOR, /* a communicator's ID. In place of a function, the key numbers a part of a struct description */
	DETAIL_ON_GPU_COMMUNICATOR, /* the ID of a GPU collective's communicator, or 0 where it is unknown */
	DETAIL_GPU_COMMUNICATOR,    /* such an ID. This belongs to no function, and its record is a struct gpu_communicator */
	DETAIL_UNREAD, /* a marker that could not be read: 1 if it may have ended a region, else 0 */
};

/* One call that has not returned. */
struct frame {
	u64 sp; /* at the function's entry */
	u64 start_ns;
	u64 child_ns;
	u64 caller; /* 0 unless the point has POINT_CALLER */
	u64 found_caller; /* by find_caller, for the call that began at found_for_ns */
	u64 found_for_ns;
	u64 bytes;
	u64 detail_id;
	u64 region; /* the thread's, when the call began */
	u64 value;
	u64 party;
	u64 kept[2]; /* for a reader that also runs at return */
	u32 point;
	u32 generation;
	u32 hidden;
	s32 result;
	s32 peer;
	s32 tag;
	s32 send_tag;
	u16 row; /* 1 + row index; 0 for a call that is not recorded */
	u16 function;
	u16 point_flags;
	u16 flags;
	u16 step_ns; /* this and `errors` are its point's */
	u8 errors;
	u8 detail_kind;
};

enum pass_flags {
	PASS_LAPSES = 0x1,     /* it has no end marker of its own */
	PASS_UNRECORDED = 0x2, /* there was no room for its region, and `path` is its parent's */
};

/* One pass through a marked region that has not ended. */
struct pass {
	u64 name;
	u64 handle; /* what else its end marker may know it by */
	u64 path;   /* a hash of its name and of those around it */
	u64 start_ns; /* on the clock that stands while recording is paused */
	u64 began_ns; /* on the real clock, for the timeline */
	u32 reentries; /* further passes that have begun inside it */
	u32 flags;
};

struct detail_key {
	u16 slot;
	u16 function;
	u32 kind;
	u64 id;
};

struct detail {
	u64 calls;
	u64 total_ns;
	u64 bytes;
	u64 unsized;
};

/* Only its own thread writes this, so it is also the scratch space: a uprobe program can be preempted. */
struct thread {
	u32 serial; /* its process's; 0 in a free record */
	u32 slot;
	u32 tid; /* in the tracer's PID namespace; 0 where that is unknown */
	u32 depth;
	u32 job; /* this and the accounts are from its process's enrolment */
	u16 job_account;
	u16 user_account;
	u64 gate; /* of the call that is being entered */
	u64 task;
	u64 host_tid; /* its ID outside every namespace */
	u64 ended_ns;
	u64 cost_ns;       /* what the probes have cost it */
	u64 debt_ns;       /* the part of that which the budget had not covered at charged_ns */
	u64 prior_debt_ns; /* likewise without POINT_CHEAP, which is paid last */
	u64 charged_ns;
	u64 alerted_debt_ns;
	u64 window_cost;   /* the number of its last sampling window << 32 | what sampled functions cost it there */
	u64 poll_start_ns; /* 0 outside a run of polls */
	u64 poll_end_ns;
	u64 poll_caller;
	u32 poll_point;
	u32 slow_polls;
	u64 poll_switches; /* these two are the scheduler's counts, as of the last long gap between polls */
	u64 poll_cpu_ns;
	u64 poll_gap_ns;     /* the waiting between the last poll and the one before it */
	u64 nap_ns;          /* the last nap in this run of polls */
	u64 doubtful_nap_ns; /* the run's first gap, if the thread slept in it. It counts once a second nap follows */
	u64 stint_start_ns; /* when its last call of MPI or SHMEM returned, and to where */
	u64 stint_caller;
	u64 sampled_stint_ns; /* the sampler writes these two: the start of the last stint that it saw, and its states */
	u64 stint_sampled_ns[STINT_STATES];
	u64 communicated_ns; /* in finished calls with POINT_COMMUNICATES, and between their polls */
	u64 communications;  /* how many such calls, without polls, clocks and queries */
	u64 now_ns;
	u64 cookie;
	u64 last_cookie;
	u64 last_sp;
	u64 word;
	u64 result; /* of the call that is returning */
	u32 returning; /* tells a reader that it runs at return, with the frame just above `depth` */
	u32 until_sample;
	u64 samples;
	u64 paused;         /* its process's `pause`, at the last entry */
	u64 markers_cut_ns; /* likewise, as is the next */
	u64 gpu_collectives;
	u64 region;    /* the path of the innermost pass */
	u64 marked_ns; /* of its last marker. Its passes are void unless that came after markers_cut_ns */
	u32 region_depth;
	u32 regions_too_deep;
	u64 overlaps;
	u64 interrupted;  /* how many frames a signal handler on the alternate stack has interrupted; mostly 0 */
	u64 signal_stack; /* that stack's lowest address, and its size */
	u64 signal_stack_bytes;
	u64 row_key;
	struct detail_key key;
	struct frame frames[MAX_DEPTH];
	struct pass passes[MAX_REGION_DEPTH];
	struct pass overlapping[OVERLAPPING_REGIONS]; /* the last that were open when the one around them ended */
	u32 known_rows[KNOWN_ROWS]; /* a cache of MAP_ROW_OF: function << 16 | 1 + row index; zero in a new thread */
	u64 usual_stints[STINT_KINDS]; /* by a hash of the two calls: its top bits | a length; zero in a new thread */
	u64 recent[RECENT_POINTS]; /* microseconds << 17 | at a shared exit << 16 | point index, for one hit in HITS_PER_SAMPLE */
	u64 cache[84];             /* the MPI reader's; zero in a new thread */
	u64 waits[279];            /* struct waits of readers/wait.h */
	u64 scratch[224];
};

enum process_flags {
	PROCESS_AT_EXITS = 0x1, /* these three are its timing: which functions keep their return addresses */
	PROCESS_CANCELS = 0x2,
	PROCESS_THROWS = 0x4,
	PROCESS_ACTIVE = 0x8,
	PROCESS_SWITCHES_STACKS = 0x10,
	PROCESS_HAS_FRAMEWORK = 0x20, /* also part of its timing: its threading runtime's queries have no probes */
};

#define PAUSED 0x8000000000000000
#define MARKERS_OFF 0xffffffffffffffff
#define REQUESTS_OFF 0xffffffffffffffff

/* Code that is the program's own. Its calls count even inside a library's call, as in a callback. */
struct program_range {
	u64 start;
	u32 bytes;
	u32 libs; /* the libraries that it is no part of */
};

/* See stints.h. */
struct stints {
	u64 count;
	u64 total_ns;
	u64 excess_ns; /* over their usual lengths */
	u64 sampled_ns[STINT_STATES];
};

struct process {
	u32 serial; /* new for each use of the slot; 0 in a free one */
	u32 flags;
	u64 pause; /* how long it has paused recording; during a pause, PAUSED | where the recording clock stands */
	u64 markers_cut_ns; /* markers up to this time are void; MARKERS_OFF while the budget samples one in its job */
	u64 requests_cut_ns; /* what is known of earlier MPI requests is void; REQUESTS_OFF while their starts and ends are sampled */
	u64 missed;        /* calls that found no thread record or no row */
	u64 ended_cost_ns; /* the highest cost among its threads that have ended */
	u64 ended_communicated_ns; /* summed over the threads whose records the probes have freed */
	u64 gpu_collectives;       /* 1 once it has issued one, which makes its waits for a GPU POINT_COMMUNICATES */
	struct stints stints[2]; /* those of usual length, and the long ones */
	u32 regions;
	u32 region_names;
	u64 host_pid;      /* its PID outside every namespace, from its first traced call on */
	u64 abi[64];       /* what the readers know of its libraries' layouts */
	struct program_range program[MAX_PROGRAM_RANGES];
};

struct row {
	u32 serial; /* its process's; 0 in a free row */
	u32 function;
	u64 untimed;
	u64 missed;
	u64 errors;
	u64 first_error; /* 1 << 32 | its code. Those calls have no detail, and are counted below, not in `errors` */
	u64 first_error_calls;
	u64 first_caller; /* the first call site's DETAIL_CALLER is here, which saves its calls a look-up */
	struct detail at_first_caller;
	u64 total_ns;
	s64 child_ns;
	u64 inverted_min_ns; /* so that zero is the starting value */
	u64 max_ns;
	u64 spin_ns;
	u64 last_end_ns; /* when a call last returned */
	u64 bytes;
	u64 unsized;
	u64 window_calls; /* the part of the calls, and of total_ns + spin_ns, that sampling windows saw */
	u64 window_ns;
	u32 window;       /* the number of the last window that saw a call */
	u32 windows;      /* how many saw one */
	u32 calls_before; /* the low bits of window_calls and window_ns before that last window */
	u32 ns_before;
	u64 calls_squared; /* each window's amount, squared and summed. The last window is not in these yet */
	u64 units_squared; /* of time, in units of 1 << WINDOW_UNIT_BITS ns */
	u32 inverted_fastest_ns[SIZE_BUCKETS]; /* by size. Threads that race here may leave the slower of two calls */
	u64 sizes[SIZE_BUCKETS];
	u64 latency[LATENCY_BUCKETS]; /* their sum is the number of timed calls */
};

enum alert_kind {
	ALERT_BUDGET,   /* id: a thread index */
	ALERT_BYSTANDER, /* slot: a point index; id: a PID of the first namespace */
	ALERT_PARALLEL, /* id: the address of a region's body that this process has not run before */
};

struct alert {
	u32 kind;
	u32 slot;
	u64 id;
};

/* One call, for the timeline. A pass through a region has only its times and thread, and what log_pass adds. */
struct call {
	u64 start_ns;
	u64 duration_ns;
	u64 caller;
	u64 bytes;
	u64 detail_id;
	u64 value;
	u32 serial;
	u32 tid;
	s32 peer;
	s32 tag;
	s32 result;
	u16 function;
	u8 flags;
	u8 detail_kind;
};

struct control {
	u64 running;
	u64 pid_namespace_device; /* 0 in the first PID namespace */
	u64 pid_namespace_inode;
	u64 income;   /* the share of a thread's time that probes may take, times 1 << INCOME_BITS; 0 without a budget */
	u64 cold_ns;  /* what a call costs more if the thread has made none for COLD_AFTER_NS */
	u64 burst_ns; /* how far ahead a thread may spend */
	u64 cheap_burst_ns; /* how far on points with POINT_CHEAP, before user space has a look */
	u64 step_ns;  /* how much further before the next alert */
	u64 slower_than_ns;
	u64 window; /* the number of the latest sampling window, which is for every job that has sampled functions */
	u64 window_start_ns;
	u64 window_ns;
	u64 job_multiple;  /* with fair shares, a job holds at most this many times what is free in a table; else 0 */
	u64 user_multiple;
	u64 capacity[TABLES];
	u64 reserved[TABLES]; /* of threads and rows: how many records the arrays have, and how many were ever given out */
	u64 used[TABLES];
	u64 bystander_ns; /* when one was last reported */
	struct detail zero; /* a new detail's value */
	u64 known_threads[KNOWN_THREADS]; /* a cache of MAP_THREAD_OF: a `host_tid` << 32 | 1 + thread index, or 0 */
	struct account accounts[MAX_ACCOUNTS];
};
