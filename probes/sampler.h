/* The sampler's records. ebpf_trace/kernel/sampler_records.py declares the same for Python. */
#pragma once

#include "records.h"

#define LOOK_PAGES 7 /* of the stack. A per-CPU value can have at most 32 KiB */
#define LOOK_RETURNS 16
#define LOOK_REGISTERS 36
#define ALWAYS 0x10000 /* the odds of a certainty */

/* The first seven are STATES of ebpf_trace/profile/stacks.py. */
enum state {
	STATE_WAITING,
	STATE_USER,
	STATE_KERNEL,
	STATE_PREEMPTED,
	STATE_THROTTLED,
	STATE_IO,
	STATE_SLEEP,
	STATE_RUNNING,   /* as a check sees it. Ticks divide that time into the user's and the kernel's */
	STATE_NEIGHBOUR, /* a share of the preempted time, by who had the CPU */
	STATE_GONE,
};

/* A thread of a traced process. find_threads reports it, and user space then lists it for the checks. */
struct watch {
	u64 task;
	u64 regs;   /* where the kernel keeps its user registers */
	u32 serial; /* its process's; 0 in a free record */
	u32 slot;
	u32 kernel_tid; /* tells whether `task` is still this thread */
	u32 tid;        /* in the tracer's PID namespace */
	u64 thread;     /* 1 + the index of its struct thread; 0 if it has made no traced call */
	u64 checked_ns;
	u64 faults;
};

struct sample_key {
	u64 task;
	u64 address; /* in user space. For a neighbour, its PID in the first namespace */
	u32 serial;
	u16 state;
	u16 cpu; /* a neighbour's. For a traced thread, 1 if it is blocked, in a wait or outside one */
};

struct sample {
	u64 time_ns;
	u32 count;
	u32 pid;     /* this and the rest describe a neighbour. The PID is 0 outside the tracer's namespace */
	u64 visible; /* it has the user of the thread that it preempted, and is in that thread's PID namespace */
	u8 comm[16];
};

/* The chance, out of ALWAYS, that a tick in one process takes a look. */
struct odds {
	u32 outside;
	u32 waiting;
};

/* A thread's registers, and the return addresses that return probes have taken off its stack. */
struct look {
	u64 weight_ns; /* how much time this look stands for */
	u64 switches;  /* how often the thread has left a CPU */
	u64 faults;
	u64 cpu; /* of a running thread */
	u32 serial;
	u32 state;
	u64 registers[LOOK_REGISTERS]; /* struct pt_regs */
	u64 slots[LOOK_RETURNS];       /* stack addresses, ending at the first 0 */
	u64 returns[LOOK_RETURNS];
};

struct sampling {
	u64 period_ns;
	u64 cpus;
	u64 watches;   /* how many records to check */
	u64 half;      /* which of the two sample tables is being written */
	u64 wait_libs; /* the libraries whose calls are waits */
	u64 pid_level; /* these two are the tracer's PID namespace */
	u64 pid_namespace;
	u64 dropped;
	struct look look;            /* the answer of look_at and of look_here */
	u8 stack[LOOK_PAGES * 4096]; /* the rest of look_here's */
};

/* Each CPU's own. A look goes to the ring from here, with as much of the stack as could be read. */
struct sampler_cpu {
	u64 cursor;
	struct look look;
	u8 stack[LOOK_PAGES * 4096];
};
