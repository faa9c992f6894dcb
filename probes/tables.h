/* Finding and making records: threads, rows and details. */
#pragma once

#include "accounts.h"

INLINE void *element(void *array, u32 index)
{
	return map_lookup(array, &index);
}

INLINE void alert(enum alert_kind kind, u32 slot, u64 id)
{
	struct alert *alert = ring_reserve(MAP(ALERTS), sizeof(*alert), 0);

	if (alert) {
		*alert = (struct alert){kind, slot, id};
		ring_submit(alert, 0);
	}
}

/* An index that was given back, or else one never used. Returns `limit` or more when there is none. */
INLINE u64 allocate(void *free, u64 *used)
{
	u32 index;

	if (queue_pop(free, &index) == 0)
		return index;
#pragma nounroll
	for (int attempt = 0; attempt < 64; attempt++) {
		u64 next = *(volatile u64 *)used;

		if (next > 0xffff || compare_and_swap(used, next, next + 1) == next)
			return next;
	}
	return ~0ULL;
}

INLINE void give_back(void *free, u32 index)
{
	queue_push(free, &index, 0);
}

INLINE struct frame *frame_at(struct thread *thread, u64 depth)
{
	OPAQUE(depth);
	return &thread->frames[depth & (MAX_DEPTH - 1)];
}

INLINE struct point *point_of(u64 cookie)
{
	return element(MAP(POINTS), cookie & 0xffffff);
}

/* The record that this thread last used, which may belong to a program that it has since replaced by exec. */
INLINE struct thread *known_thread(void)
{
	u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);

	return known && *known ? element(MAP(THREADS), *known - 1) : NULL;
}

#define BYSTANDER_INTERVAL_NS 10000000

INLINE void report_bystander(struct pt_regs *regs)
{
	u64 now = clock_ns();

	if (now - CONTROL->bystander_ns > BYSTANDER_INTERVAL_NS) {
		CONTROL->bystander_ns = now;
		alert(ALERT_BYSTANDER, link_cookie(regs) & 0xffffff, current_pid_tgid() >> 32);
	}
}

INLINE struct process *enrolled_process(struct enrolment *enrolment)
{
	return element(MAP(PROCESSES), FRESH(enrolment)->slot - 1);
}

/* A record for this thread. One that is left from before its process was last enrolled is used again. */
INLINE struct thread *take_thread(struct enrolment *enrolment)
{
	u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, CREATE_STORAGE);
	if (!known)
		return NULL;
	struct thread *thread = *known ? element(MAP(THREADS), *known - 1) : NULL;

	if (thread) {
		count_taken(thread, TABLE_THREADS, -1);
		return thread;
	}
	if (!is_within_share(FRESH(enrolment)->job_account, FRESH(enrolment)->user_account, TABLE_THREADS))
		return NULL;
	*known = allocate(MAP(FREE_THREADS), &CONTROL->threads_used) + 1;
	if (!*known || !(thread = element(MAP(THREADS), *known - 1)))
		*known = 0;
	return thread;
}

/* Gives this thread a record, if its process is traced. */
INLINE struct thread *new_thread(struct pt_regs *regs)
{
	struct enrolment *enrolment = task_storage(MAP(ENROLMENTS), current_leader(), NULL, 0);
	if (!enrolment || !enrolment->slot) {
		report_bystander(regs);
		return NULL;
	}
	struct process *process = enrolled_process(enrolment);
	if (!process || !(process->flags & PROCESS_ACTIVE))
		return NULL;

	struct thread *thread = take_thread(enrolment);
	if (!thread) {
		count_lost(FRESH(enrolment)->job_account, LOST_THREADS_FULL);
		if ((process = enrolled_process(enrolment)))
			ADD(process->missed, 1);
		return NULL;
	}

	__builtin_memset(thread, 0, __builtin_offsetof(struct thread, frames));
	__builtin_memset(thread->usual_stints, 0, sizeof(thread->usual_stints));
	__builtin_memset(thread->cache, 0, sizeof(thread->cache));
	OPAQUE(enrolment);
	thread->slot = enrolment->slot - 1;
	thread->job = enrolment->job;
	thread->job_account = enrolment->job_account;
	thread->user_account = enrolment->user_account;
	count_taken(thread, TABLE_THREADS, 1);
	thread->task = (u64)current_task();
	if (CONTROL->pid_namespace_inode)
		namespace_pid_tgid(CONTROL->pid_namespace_device, CONTROL->pid_namespace_inode, &thread->word, 8);
	else
		thread->word = current_pid_tgid();
	thread->tid = thread->word;
	BARRIER();
	process = element(MAP(PROCESSES), thread->slot);
	if (process)
		process->host_pid = current_pid_tgid() >> 32;
	/* If the process was withdrawn meanwhile, the record matches no slot. It is freed when the thread ends. */
	thread->serial = process && process->serial ? process->serial : ~0;
	return thread;
}

/* 1 + the index of the row for this thread's process and a function, or 0 when the table is full. */
INLINE u16 row_for(struct thread *thread, struct point *point)
{
	u64 *word = element(MAP(ROW_OF), (thread->slot * MAX_FUNCTIONS + point->function) / 4);
	if (!word)
		return 0;
	u16 found = *word >> point->function % 4 * 16;
	if (found || thread->slot < OVERFLOW_SLOTS)
		return found;

	if (!is_within_share(FRESH(thread)->job_account, FRESH(thread)->user_account, TABLE_ROWS))
		return 0;
	thread->word = allocate(MAP(FREE_ROWS), &CONTROL->rows_used);
	if (thread->word >= CONTROL->capacity[TABLE_ROWS])
		return 0;
#pragma nounroll
	for (int attempt = 0; attempt < 8; attempt++) {
		OPAQUE(thread);
		OPAQUE(point);
		u64 seen = *(volatile u64 *)word;
		u32 shift = point->function % 4 * 16;

		if ((u16)(seen >> shift))
			break;
		if (compare_and_swap(word, seen, seen | (thread->word + 1) << shift) == seen) {
			struct row *row = element(MAP(ROWS), thread->word);

			if (row) {
				row->function = point->function;
				BARRIER();
				row->serial = thread->serial;
			}
			count_taken(thread, TABLE_ROWS, 1);
			return thread->word + 1;
		}
	}
	OPAQUE(thread);
	give_back(MAP(FREE_ROWS), thread->word);
	return *word >> point->function % 4 * 16;
}

/* Where a call is to be counted, if anywhere. */
INLINE struct row *row_of(struct frame *frame)
{
	return frame->row && !(frame->flags & FRAME_PAUSED) ? element(MAP(ROWS), frame->row - 1) : NULL;
}

/* Makes the detail that thread->key names. Returns NULL if there is no room for it. */
INLINE void *add_detail(struct thread *thread, void *value)
{
	if (is_within_share(FRESH(thread)->job_account, FRESH(thread)->user_account, TABLE_DETAILS) &&
	    map_update(MAP(DETAILS), &FRESH(thread)->key, value, ONLY_IF_NEW) == 0)
		count_taken(thread, TABLE_DETAILS, 1);
	void *detail = map_lookup(MAP(DETAILS), &FRESH(thread)->key);

	if (!detail)
		lose(thread, LOST_DETAILS_FULL);
	return detail;
}

/* The detail that thread->key names, made if it is new. */
INLINE struct detail *detail_for(struct thread *thread)
{
	struct detail *detail = map_lookup(MAP(DETAILS), &thread->key);

	return detail ? detail : add_detail(thread, &CONTROL->zero);
}
