/* Finding and making records: threads, rows and details. */
#pragma once

#include "accounts.h"

INLINE void *element(void *array, u32 index)
{
	return map_lookup(array, &index);
}

/* The verifier inlines both look-ups. */
INLINE void *in_chunks(void *chunks, u32 index, u32 each)
{
	u32 key = index / each;
	void *chunk = map_lookup(chunks, &key);

	key = index % each;
	return chunk ? map_lookup(chunk, &key) : NULL;
}

INLINE struct process *process_at(u32 slot)
{
	return in_chunks(MAP(PROCESSES), slot, CHUNK_PROCESSES);
}

INLINE struct row *row_at(u32 index)
{
	return in_chunks(MAP(ROWS), index, CHUNK_ROWS);
}

INLINE struct thread *thread_at(u32 index)
{
	if (__builtin_expect(index & SPILLED, 0)) {
		struct thread *spilled = map_lookup(MAP(SPILLED_THREADS), &index);

		OPAQUE(spilled); /* Otherwise one call would serve both maps, and the verifier could not inline it. */
		return spilled;
	}
	return map_lookup(MAP(THREADS), &index);
}

INLINE void alert(enum alert_kind kind, u32 slot, u64 id)
{
	struct alert *alert = ring_reserve(MAP(ALERTS), sizeof(*alert), 0);

	if (alert) {
		*alert = (struct alert){kind, slot, id};
		ring_submit(alert, 0);
	}
}

/* An index that was given back, or else one never used. Returns all ones when there is none. */
INLINE u64 allocate(void *free, enum table table)
{
	u32 index;

	if (queue_pop(free, &index) == 0)
		return index;
#pragma nounroll
	for (int attempt = 0; attempt < 64; attempt++) {
		struct control *control = FRESH(CONTROL);
		u64 next = *(volatile u64 *)&control->used[table];

		if (next >= control->reserved[table])
			break;
		if (compare_and_swap(&control->used[table], next, next + 1) == next)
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
	return in_chunks(MAP(POINTS), cookie & 0xffffff, CHUNK_POINTS);
}

INLINE u64 *cache_entry(u64 host_tid)
{
	OPAQUE(host_tid);
	return &CONTROL->known_threads[host_tid % KNOWN_THREADS];
}

/* The record that this thread last used, which may belong to a program that it has since replaced by exec. */
INLINE struct thread *known_thread(void)
{
	u64 host_tid = TASK_FIELD(u32, current_task(), PID_OFFSET);
	u64 known = *cache_entry(host_tid) ^ host_tid << 32;

	if (__builtin_expect(known - 1 >= 0xffffffff, 0)) {
		u64 *stored = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);

		if (!stored || !(known = *stored))
			return NULL;
	}
	OPAQUE(known);
	return thread_at(known - 1);
}

/* Task storage takes a tenth of the probe's time. The first thread to ask for an entry keeps it until it ends. */
INLINE void cache_thread(struct thread *thread)
{
	u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);

	thread->host_tid = (u32)current_pid_tgid();
	if (known)
		compare_and_swap(cache_entry(thread->host_tid), 0, thread->host_tid << 32 | *known);
}

INLINE void uncache_thread(struct thread *thread, u64 known)
{
	compare_and_swap(cache_entry(thread->host_tid), thread->host_tid << 32 | known, 0);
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
	return process_at(FRESH(enrolment)->slot - 1);
}

/* User space looks for spilled records only once the array has been full. */
INLINE bool may_spill(void)
{
	struct control *control = CONTROL;
	u64 used = control->used[TABLE_THREADS];

	return used == control->reserved[TABLE_THREADS] && used < control->capacity[TABLE_THREADS];
}

/* Has the kernel allocate a record, and sets *known to 1 + its index. A second try may find what the first lacked. */
INLINE void spill_thread(u64 *known)
{
#pragma nounroll
	for (int attempt = 0; attempt < 3; attempt++) {
		void *zero = element(MAP(THREADS), CONTROL->reserved[TABLE_THREADS]);

		*known = SPILLED | random_word() % SPILLED;
		if (zero && map_update(MAP(SPILLED_THREADS), known, zero, ONLY_IF_NEW) == 0) {
			++*known;
			return;
		}
	}
	*known = 0;
}

INLINE void free_thread(u32 index)
{
	if (index & SPILLED)
		map_delete(MAP(SPILLED_THREADS), &index);
	else
		queue_push(MAP(FREE_THREADS), &index, 0);
}

/* A record for this thread. One that is left from before its process was last enrolled is used again. */
INLINE struct thread *take_thread(struct enrolment *enrolment)
{
	u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, CREATE_STORAGE);
	if (!known)
		return NULL;
	struct thread *thread = *known ? thread_at(*known - 1) : NULL;

	if (thread) {
		count_taken(thread, TABLE_THREADS, -1);
		return thread;
	}
	if (!is_within_share(FRESH(enrolment)->job_account, FRESH(enrolment)->user_account, TABLE_THREADS))
		return NULL;
	*known = allocate(MAP(FREE_THREADS), TABLE_THREADS) + 1;
	if (!*known && may_spill())
		spill_thread(known);
	return *known ? thread_at(*known - 1) : NULL;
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
	__builtin_memset(thread->known_rows, 0, sizeof(thread->known_rows));
	__builtin_memset(thread->usual_stints, 0, sizeof(thread->usual_stints));
	__builtin_memset(thread->cache, 0, sizeof(thread->cache));
	OPAQUE(enrolment);
	thread->slot = enrolment->slot - 1;
	thread->job = enrolment->job;
	thread->job_account = enrolment->job_account;
	thread->user_account = enrolment->user_account;
	count_taken(thread, TABLE_THREADS, 1);
	thread->task = (u64)current_task();
	cache_thread(thread);
	if (CONTROL->pid_namespace_inode)
		namespace_pid_tgid(CONTROL->pid_namespace_device, CONTROL->pid_namespace_inode, &thread->word, 8);
	else
		thread->word = current_pid_tgid();
	thread->tid = thread->word;
	BARRIER();
	process = process_at(thread->slot);
	if (process)
		process->host_pid = current_pid_tgid() >> 32;
	/* If the process was withdrawn meanwhile, the record matches no slot. It is freed when the thread ends. */
	thread->serial = process && process->serial ? process->serial : ~0;
	return thread;
}

/* Makes the row for this thread's process and a function, unless another thread is first. */
INLINE void add_row(struct thread *thread)
{
	if (!is_within_share(FRESH(thread)->job_account, FRESH(thread)->user_account, TABLE_ROWS))
		return;
	thread->word = allocate(MAP(FREE_ROWS), TABLE_ROWS) + 1;
	struct row *row = row_at(thread->word - 1);
	if (!row)
		return;
	if (map_update(MAP(ROW_OF), &FRESH(thread)->row_key, &FRESH(thread)->word, ONLY_IF_NEW)) {
		give_back(MAP(FREE_ROWS), thread->word - 1);
		return;
	}
	row->function = (u16)thread->row_key;
	BARRIER();
	row->serial = thread->serial;
	count_taken(thread, TABLE_ROWS, 1);
}

/* 1 + the index of the row for this thread's process and a function, or 0 when the table is full. */
INLINE u16 row_for(struct thread *thread, struct point *point)
{
	u64 known = thread->known_rows[point->function % KNOWN_ROWS] ^ point->function << 16;

	if (__builtin_expect(known - 1 < 0xffff, 1))
		return known;
	if (thread->slot < OVERFLOW_SLOTS)
		return 0;
	thread->row_key = thread->slot << 16 | point->function;
	u64 *found = map_lookup(MAP(ROW_OF), &FRESH(thread)->row_key);

	if (!found) {
		add_row(thread);
		if (!(found = map_lookup(MAP(ROW_OF), &FRESH(thread)->row_key)))
			return 0;
	}
	OPAQUE(thread);
	thread->known_rows[thread->row_key % KNOWN_ROWS] = thread->row_key << 16 | *found;
	return *found;
}

/* Where a call is to be counted, if anywhere. */
INLINE struct row *row_of(struct frame *frame)
{
	return frame->row && !(frame->flags & FRAME_PAUSED) ? row_at(frame->row - 1) : NULL;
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
