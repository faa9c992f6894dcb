/* Tracks runs of polls. The gaps between them in which the thread did no work count as waiting, like the calls. */
#pragma once

#include "tables.h"

/* A longer gap between two polls is taken for work, unless the thread left its CPU in it and hardly ran. */
#define SPIN_GAP_NS 10000
#define LONGEST_NAP_NS 1500000000
/* What it takes to poll, fall asleep and wake. */
#define NAP_CPU_NS 100000
/* One long gap is a preemption or a pause in sampling. This many in a row end the run. */
#define SLOW_POLLS 3

/*
 * Returns the time that the thread has napped for since its last poll. The scheduler brings a thread's CPU time up to
 * date only at a switch or a tick, so the first gap of a run may be charged with the work that came before it.
 */
INLINE u64 napped_ns(struct thread *thread, struct frame *frame, u64 gap_ns)
{
	void *task = current_task();
	u64 switches = TASK_FIELD(u64, task, NVCSW_OFFSET) << 32 | (u32)TASK_FIELD(u64, task, NIVCSW_OFFSET);
	u64 cpu_ns = TASK_FIELD(u64, task, SE_OFFSET + SUM_EXEC_RUNTIME_OFFSET) - thread->poll_cpu_ns;
	u64 changed = switches ^ thread->poll_switches, doubtful_ns = thread->doubtful_nap_ns;

	thread->poll_switches = switches;
	thread->poll_cpu_ns += cpu_ns;
	thread->doubtful_nap_ns = 0;
	if (!changed || !thread->poll_start_ns || gap_ns > LONGEST_NAP_NS)
		return 0;
	/* The polls between two sampling windows went unseen. */
	if (frame->flags & FRAME_IN_WINDOW && thread->poll_end_ns < CONTROL->window_start_ns)
		return 0;
	if (cpu_ns <= (changed >> 32 ? NAP_CPU_NS + gap_ns / 8 : NAP_CPU_NS / 2)) {
		thread->nap_ns = gap_ns;
		return gap_ns + doubtful_ns;
	}
	if (changed >> 32 && !thread->nap_ns && !thread->slow_polls)
		thread->doubtful_nap_ns = gap_ns;
	return 0;
}

INLINE void note_poll(struct thread *thread, struct frame *frame)
{
	thread->word = thread->now_ns - thread->poll_end_ns;
	thread->poll_point = frame->point;
	thread->poll_gap_ns = 0;
	if (!thread->poll_start_ns || thread->word > SPIN_GAP_NS) {
		thread->word = napped_ns(thread, frame, thread->word);
		OPAQUE(thread);
		if (!thread->word) {
			thread->slow_polls = thread->poll_start_ns ? thread->slow_polls + 1 : 0;
			if (!thread->poll_start_ns || thread->slow_polls >= SLOW_POLLS) {
				thread->poll_start_ns = thread->now_ns;
				thread->nap_ns = 0;
			}
			return;
		}
	}
	struct row *row = row_of(frame);

	thread->slow_polls = 0;
	if (!row)
		return;
	ADD(row->spin_ns, thread->word);
	thread->poll_gap_ns = thread->word;
	thread->communicated_ns += thread->word * (frame->point_flags / POINT_COMMUNICATES & 1);
	if (frame->flags & FRAME_IN_WINDOW)
		ADD(row->window_ns, thread->word);
}
