/* Each thread's account of what the probes cost it. User space decides what to do about it. */
#pragma once

#include "tables.h"

INLINE void charge(struct thread *thread, struct site *site)
{
	u64 now = thread->now_ns;

	thread->cost_ns += site->cost_ns;
	if (!CONTROL->stretch)
		return;
	if (site->gate != GATE_OPEN)
		ADD(site->gated_hits[site->gate == GATE_SHUT], 1);
	if (thread->paid_until_ns < now)
		thread->paid_until_ns = now;
	thread->paid_until_ns += site->cost_ns * CONTROL->stretch / 16;
	if (thread->until_sample--)
		return;

	/* The stride varies, so that it cannot fall in step with a loop. */
	thread->until_sample = HITS_PER_SAMPLE / 2 + (now * 0x9e3779b97f4a7c15 >> 32) % (HITS_PER_SAMPLE - 1);
	thread->recent[thread->samples++ % RECENT_SITES] = now / 1000 << 16 | (u16)thread->cookie;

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
