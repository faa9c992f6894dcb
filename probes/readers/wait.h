/* Where an MPI function that waits or polls has its requests, and what a thread remembers of them. */
#pragma once

enum wait_ends {
	ENDS_SOME, /* it may return with some of its requests, or all, incomplete */
	ENDS_ALL,
	ENDS_FREED, /* it gives up its request, and waits for nothing */
};

struct wait_settings {
	u8 last; /* the highest argument that is read */
	u8 count;
	u8 requests;
	u8 ends;
};

#define MAX_AWAITED 64
#define RECENT_POLLS 16

struct awaited {
	u64 handle;
	u64 party; /* 0 if the probes did not see the request start */
	s32 tag;
	u16 function; /* the one that started it */
};

/* A poll for one request or message. One for several requests has their address as its handle. */
struct poll {
	u64 start_ns;
	struct awaited awaited;
	u32 requests; /* how many; 0 for a probe */
};

/* A thread record's `waits`: the requests of its latest wait or poll. Each mask has a bit for each of `requests`. */
struct waits {
	u64 start_ns; /* of that call */
	u64 run_ns;   /* of its run of polls, or 0 */
	u64 address;
	u64 active;  /* neither null nor complete from its start */
	u64 pending; /* not known to be complete when the call began */
	u64 turn;    /* the requests that have yet to be charged with a fruitless poll, in this round */
	u32 count;   /* the call's own, which may be more than the list holds */
	u32 polls;
	struct awaited requests[MAX_AWAITED];
	struct poll recent[RECENT_POLLS];
};
