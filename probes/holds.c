/* The probes on the dynamic loader of a command that we started. They stop a thread when it has loaded what matters. */
#include "tables.h"

#define SIGURG 23
#define PROT_EXEC 4

INLINE u64 task_word(u32 offset)
{
	return kernel_word((u64)current_task() + offset);
}

INLINE u64 mix(u64 sum, u64 word)
{
	return (sum ^ word) * 0x9e3779b97f4a7c15;
}

/* The same as `fingerprint` in dull_files.py. The kernel keeps flags above a ctime's nanoseconds. */
INLINE u64 fingerprint(u32 fd)
{
	u64 table = kernel_word(task_word(FILES_OFFSET) + FDT_OFFSET);
	u64 inode = kernel_word(kernel_word(kernel_word(table + FD_OFFSET) + 8 * (u64)fd) + F_INODE_OFFSET);
	u64 sum = mix(0, kernel_word(inode + I_INO_OFFSET));

	sum = mix(sum, kernel_word(inode + I_SIZE_OFFSET));
	sum = mix(sum, kernel_word(inode + I_CTIME_SEC_OFFSET));
	return mix(sum, kernel_word(inode + I_CTIME_NSEC_OFFSET) & 0x3fffffff) | 1;
}

INLINE void note_map(struct hold *hold, u32 fd)
{
	u64 print = fingerprint(fd);
	struct dull_files *dull = element(MAP(DULL_FILES), 0);

	hold->sees_maps = 1;
	/* Even a dull file may now lie where the tracer still believes the unloaded one to be. */
	if (hold->vacated || !dull || dull->slots[print >> 48 & (DULL_SLOTS - 1)] != print)
		hold->is_due = 1;
}

INLINE void note_unmap(struct hold *hold, struct hold_filter *filter, u64 start, u64 bytes)
{
#pragma nounroll
	for (int index = 0; index < MAX_WATCHED; index++) {
		u64 watched = filter->watched[index];

		if (watched - start < bytes) {
			hold->unloads++;
			hold->vacated = 1;
			hold->is_due |= watched & STOP_AT_UNLOAD;
		}
	}
}

/* The loader calls its hook before and after each change, and often nothing has happened in between. */
INLINE bool needs_stop(struct hold *hold, struct hold_filter *filter)
{
	u64 before = hold->code_pages;

	hold->code_pages = kernel_word(task_word(MM_OFFSET) + EXEC_VM_OFFSET);
	if (filter && filter->on && hold->sees_maps)
		return hold->is_due;
	return hold->is_due || hold->code_pages != before;
}

/* The signal stops the thread for the ptracer, which swallows it. The loader's lock keeps other threads out of here. */
int libraries_change(struct pt_regs *regs)
{
	struct hold *hold = task_storage(MAP(HOLDS), current_leader(), NULL, 0);
	struct hold_filter *filter = task_storage(MAP(HOLD_FILTERS), current_leader(), NULL, 0);
	u64 site = link_cookie(regs);

	if (!hold || !hold->held)
		return 0;
	if (site == SITE_MAP) {
		if (ARGUMENT_2(regs) & PROT_EXEC)
			note_map(hold, ARGUMENT_4(regs));
	} else if (site == SITE_UNMAP) {
		if (filter)
			note_unmap(hold, filter, ARGUMENT_0(regs), ARGUMENT_1(regs));
	} else if (needs_stop(hold, filter)) {
		/* A thread that blocks the signal runs on. It counts twice, which is how user space can tell. */
		u64 blocks = task_word(BLOCKED_OFFSET) >> (SIGURG - 1) & 1;

		hold->is_due = hold->vacated = 0;
		ADD(hold->signalled, 1 + blocks);
		signal_thread(SIGURG);
	}
	return 0;
}
