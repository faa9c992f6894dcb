/* What the probes on a started command's dynamic loader share with user space. */
#pragma once

#define DULL_SLOTS 16384
#define MAX_WATCHED 64
#define STOP_AT_UNLOAD 1

/* A link's cookie. */
enum loader_site {
	SITE_HOOK,  /* the function that the loader calls before and after each change */
	SITE_MAP,   /* its mmap system call */
	SITE_UNMAP, /* its munmap system call */
};

struct hold {
	u64 held;
	u64 signalled;
	u64 code_pages; /* the size of its executable mappings at the last SITE_HOOK */
	u64 unloads;  /* of watched code */
	u8 sees_maps; /* SITE_MAP has been seen to work, so a filter can be trusted */
	u8 vacated;   /* watched code has been unloaded since the last signal */
	u8 is_due;    /* the next SITE_HOOK signals */
};

/* A process that has one of these is stopped only for the changes that matter. */
struct hold_filter {
	u64 on;
	u64 watched[MAX_WATCHED]; /* where the code of each file that is not dull starts, perhaps with STOP_AT_UNLOAD */
};

/* The fingerprints of files that are of no interest. Each is in the slot that its high bits give. */
struct dull_files {
	u64 slots[DULL_SLOTS];
};
