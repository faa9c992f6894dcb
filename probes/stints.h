/*
 * A stint is a thread's work between two calls of MPI or SHMEM. Stints between the same two calls mostly take the same
 * time, so those that take longer show uneven work, however short the steps are. The sampler notes what they were doing.
 */
#pragma once

#include "tables.h"

#define SHORTEST_STINT_NS 200000
#define USUAL_BITS 48

INLINE bool ends_a_stint(struct frame *frame)
{
	return frame->point_flags & POINT_COMMUNICATES && (frame->point_flags & (POINT_CHEAP | POINT_POLL)) != POINT_CHEAP;
}

/* The usual length follows the shorter stints: it falls quickly and rises slowly. It returns 0 for a first stint. */
INLINE u64 usual_length_ns(struct thread *thread, struct frame *frame, u64 length_ns)
{
	u64 hash = (thread->stint_caller + frame->point) * 0x9e3779b97f4a7c15, index = hash >> 32 & (STINT_KINDS - 1);

	OPAQUE(index);
	u64 *entry = &thread->usual_stints[index & (STINT_KINDS - 1)], tag = hash >> USUAL_BITS << USUAL_BITS;
	u64 usual_ns = *entry ^ tag;

	if (usual_ns >> USUAL_BITS || !usual_ns) {
		*entry = tag | length_ns;
		return 0;
	}
	/* A far shorter one is mostly a gap between two calls in a row, in which the thread was preempted. */
	if (length_ns < usual_ns / 4)
		length_ns = usual_ns - usual_ns / 16;
	*entry = tag | (length_ns < usual_ns ? (usual_ns + 3 * length_ns) / 4 : usual_ns + usual_ns / 1024);
	return usual_ns;
}

INLINE void count_stint(struct thread *thread, struct frame *frame)
{
	thread->word = thread->now_ns - thread->stint_start_ns;
	if (thread->word < SHORTEST_STINT_NS || !thread->stint_start_ns || !ends_a_stint(frame) || thread->paused & PAUSED)
		return;
	if (frame->point_flags & POINT_POLL && thread->poll_start_ns)
		return;
	struct process *process = process_at(thread->slot);
	u64 usual_ns = process ? usual_length_ns(thread, frame, thread->word) : 0;

	if (!usual_ns)
		return;
	struct stints *stints = &process->stints[0];

	if (thread->word > usual_ns + usual_ns / 12) {
		stints = &process->stints[1];
		ADD(stints->excess_ns, thread->word - usual_ns);
	}
	ADD(stints->count, 1);
	ADD(stints->total_ns, thread->word);
	if (thread->sampled_stint_ns != thread->stint_start_ns)
		return;
#pragma unroll
	for (int state = 1; state < STINT_STATES; state++)
		ADD(stints->sampled_ns[state], thread->stint_sampled_ns[state]);
}
