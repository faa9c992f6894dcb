/* A call that marks a region, names one, or pauses recording. Arguments count from 1, and 0 means none. */
#pragma once

/* A name is one word: one of these kinds, and what that kind says. */
#define NAME_KIND 0xe000000000000000
#define NAME_TEXT 0x2000000000000000    /* its hash */
#define NAME_ADDRESS 0x4000000000000000 /* of a constant that the process has never paged in */
#define NAME_HANDLE 0x6000000000000000  /* one that we did not see being made */
#define NAME_EVENT 0x8000000000000000   /* likewise, a type of Extrae's */
#define NAME_EPOCH 0xa000000000000000
#define NAME_SITE 0xc000000000000000    /* the marker's return address, where nothing else tells regions apart */
#define NAME_IS_PHASE 0x1000000000000000 /* only in struct region */
#define NAME_BITS 0x0fffffffffffffff
#define NAME_ADDRESS_BITS 48 /* The byte above a text's address is 1 + its length, or 0 if a NUL ends it. */

/* A tool gives this handle, or 0, to every region that it does not measure. Those just below stand for its stacks. */
#define SHARED_HANDLE 0xffffffffffffffff
#define MAX_STACKS 255

/* MAP_REGION_OF, by struct handle_key: a name, or the path of one pass. */
#define MAX_REGION_HANDLES 32768

/* MAP_REGION_NAMES, by name: its text, so that a job's ranks share one copy. */
#define MAX_REGION_NAMES 8192
#define REGION_NAME_BYTES 256

/* A program that makes up a name for each step must not take the tables from the others. */
#define REGIONS_OF_A_PROCESS 256
#define NAMES_OF_A_PROCESS 1024

struct region {
	u64 calls;
	u64 total_ns;
	u64 name;
	u64 parent; /* a path, or 0 */
};

/* The first five are the first argument of our own marker, in ebpf_trace/include/ebpf_trace.h. */
enum marker_action {
	MARK_BEGIN,
	MARK_END,
	MARK_PHASE,
	MARK_PAUSE,
	MARK_RESUME,
	MARK_OWN,
	MARK_NAME,  /* gives a name a handle */
	MARK_NEXT,  /* ends the region that `subject` names, and begins another */
	MARK_EPOCH, /* ends the last epoch, and begins another */
	MARK_EVENT, /* ends the region of the type `handle` and, unless `subject` is 0, begins another */
	MARK_LEVEL, /* pauses if `subject` is 0, and resumes if it is 1 */
	MARK_ROOT,  /* begins a thread's outermost region, which needs no end */
	MARK_UNREAD, /* is only counted, for a note */
	MARK_NONE,   /* only hides the markers that it calls */
};

struct marker_settings {
	u32 phase_bits; /* of the argument `kind`, those that make it a phase */
	u8 last;        /* the highest argument that is read */
	u8 action;
	u8 name;
	u8 length; /* of a name that no NUL ends, as in Fortran */
	u8 handle;
	u8 subject;
	u8 kind;
	u8 yields; /* where it stores the name's handle */
	u8 stack;  /* not 0 for a push or a pop: a pop ends the innermost pass with the same number */
	u8 returns_handle;
	u8 frees_handle; /* an end, of a pass whose beginning returned a handle for it alone */
	u8 may_share;    /* different names may get one handle */
	u8 is_optional;  /* an end that the tool also makes for regions whose beginning is not read */
	u8 by_reference; /* of `handle`, `subject` and `kind` */
	u8 indirect;     /* `name` and `handle` point to C++ objects that start with them. Such a handle only stands for a name */
	u8 is_leaf;      /* it makes no traced call */
	u8 forwards;     /* a leaf that may pass its call on to another, which is then not read */
};
