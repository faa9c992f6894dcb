/* What each job and user holds of the tables, so that none can take them from the others. */
#pragma once

#include "kernel.h"

INLINE struct account *account_at(u64 index)
{
	OPAQUE(index);
	return &CONTROL->accounts[index & (MAX_ACCOUNTS - 1)];
}

INLINE s64 held_by(u64 index, enum table table)
{
	struct account *account = account_at(index);

	return (s32)(account->taken[table] - account->freed[table]);
}

/* Whether a job may take one more entry. ebpf_trace/tracing/shares.py has the same rule, and explains it. */
INLINE bool is_within_share(u64 job_account, u64 user_account, enum table table)
{
	if (!CONTROL->job_multiple)
		return true;
	s64 free = CONTROL->capacity[table] - held_by(NODE_ACCOUNT, table);

	return held_by(job_account, table) < free * (s64)CONTROL->job_multiple &&
	       held_by(user_account, table) < free * (s64)CONTROL->user_multiple;
}

/* Records that a thread's job has taken entries of a table or, if `entries` is negative, given them back. */
INLINE void count_taken(struct thread *thread, enum table table, s32 entries)
{
	ADD(CONTROL->accounts[NODE_ACCOUNT].taken[table], entries);
	ADD(account_at(FRESH(thread)->job_account)->taken[table], entries);
	ADD(account_at(FRESH(thread)->user_account)->taken[table], entries);
}

INLINE void count_lost(u64 job_account, enum lost reason)
{
	ADD(CONTROL->accounts[NODE_ACCOUNT].lost[reason], 1);
	ADD(account_at(job_account)->lost[reason], 1);
}

INLINE void lose(struct thread *thread, enum lost reason)
{
	count_lost(FRESH(thread)->job_account, reason);
}
