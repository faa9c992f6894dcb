/* Each thread's account of what the probes cost it. User space decides what to do about it. */
#pragma once

#include "tables.h"

/* Sets thread->gate for a hit on this probe point. A function is sampled in one job, whatever the others do. */
INLINE void find_gate(struct thread *thread, struct point *point)
{
	thread->gate = GATE_OPEN;
	if (!point->sampled)
		return;
	thread->word = (u64)thread->job << 32 | point->function;
	struct sampled *sampled = map_lookup(MAP(SAMPLED), &thread->word);

	if (!sampled)
		return;
	if (CONTROL->window_open) {
		thread->gate = GATE_WINDOW;
		ADD(sampled->cost_ns[0], point->cost_ns);
	} else {
		thread->gate = GATE_SHUT;
		ADD(sampled->cost_ns[1], point->cost_ns);
	}
}

INLINE void charge(struct thread *thread, struct point *point)
{
	u64 now = thread->now_ns;

	thread->cost_ns += point->cost_ns;
	if (!CONTROL->stretch)
		return;
	if (thread->paid_until_ns < now)
		thread->paid_until_ns = now;
	thread->paid_until_ns += point->cost_ns * CONTROL->stretch / 16;
	if (thread->until_sample--)
		return;

	/* The stride varies, so that it cannot fall in step with a loop. */
	thread->until_sample = HITS_PER_SAMPLE / 2 + (now * 0x9e3779b97f4a7c15 >> 32) % (HITS_PER_SAMPLE - 1);
	thread->recent[thread->samples++ % RECENT_POINTS] = now / 1000 << 16 | (u16)thread->cookie;

	/* Only a debt that grows is news. */
	u64 debt_ns = thread->paid_until_ns - now;
	if (debt_ns < thread->alerted_debt_ns) {
		thread->alerted_debt_ns = debt_ns;
	} else if (debt_ns > CONTROL->burst_ns && debt_ns > thread->alerted_debt_ns + CONTROL->step_ns) {
		thread->alerted_debt_ns = debt_ns;
		u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);

		if (known)
			alert(ALERT_BUDGET, thread->slot, *known - 1);
	}
}
