/* Tracks runs of back-to-back polls. The gaps between them count as waiting, like the calls themselves. */
#pragma once

#include "tables.h"

/* A longer gap between two polls is taken for work. */
#define SPIN_GAP_NS 10000
/* One long gap is a preemption or a pause in sampling. This many in a row end the run. */
#define SLOW_POLLS 3

INLINE void note_poll(struct thread *thread, struct frame *frame)
{
	u64 gap_ns = thread->now_ns - thread->poll_end_ns;

	thread->poll_point = frame->point;
	if (thread->poll_start_ns && gap_ns <= SPIN_GAP_NS) {
		struct row *row = row_of(frame);

		thread->slow_polls = 0;
		if (!row)
			return;
		ADD(row->spin_ns, gap_ns);
		if (frame->flags & FRAME_IN_WINDOW)
			ADD(row->window_ns, gap_ns);
	} else if (!thread->poll_start_ns || ++thread->slow_polls >= SLOW_POLLS) {
		thread->poll_start_ns = thread->now_ns;
	}
}
