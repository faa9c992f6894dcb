/* Charges each thread for its probes, and records the sampling windows. User space decides what to sample. */
#pragma once

#include "tables.h"

/* The program's own work has pushed the probes' code and records out of the nearest caches by then. */
#define COLD_AFTER_NS 100000

/* Sets thread->gate for a hit on this probe point. Each job has its own set of sampled functions. */
INLINE void find_gate(struct thread *thread, struct point *point)
{
	thread->gate = GATE_OPEN;
	if (!point->sampled)
		return;
	thread->word = (u64)thread->job << 32 | point->function;
	struct sampled *sampled = map_lookup(MAP(SAMPLED), &thread->word);

	if (!sampled)
		return;
	if (clock_ns() - CONTROL->window_start_ns < CONTROL->window_ns) {
		thread->gate = GATE_WINDOW;
		ADD(sampled->cost_ns[0], point->cost_ns);
		if (thread->window_cost >> 32 != CONTROL->window)
			thread->window_cost = CONTROL->window << 32;
		thread->window_cost += point->cost_ns;
		/* Without an atomic: the busiest thread writes again at its next call. */
		if (sampled->peak_cost < thread->window_cost)
			sampled->peak_cost = thread->window_cost;
	} else {
		thread->gate = GATE_SHUT;
		ADD(sampled->cost_ns[1], point->cost_ns);
	}
}

/*
 * Adds a call to the sample as it begins, so that one whose return is never seen counts too. A window's first call
 * closes the totals of the window before. Two threads may both do that, which only overstates the variance.
 */
INLINE void count_in_window(struct thread *thread, struct frame *frame)
{
	struct row *row = row_of(frame);

	frame->flags |= FRAME_IN_WINDOW;
	if (!row)
		return;
	if (row->window != thread->window_cost >> 32) {
		row->window = thread->window_cost >> 32;
		u64 amount = (u32)(row->window_calls - row->calls_before);

		row->calls_before += amount;
		ADD(row->calls_squared, amount * amount);
		amount = (u32)(row->window_ns - row->ns_before);
		row->ns_before += amount;
		amount >>= WINDOW_UNIT_BITS;
		ADD(row->units_squared, amount * amount);
		row->windows++;
	}
	ADD(row->window_calls, 1);
}

/* Polls, clocks and queries get only what the other calls leave of the budget, so the debt has a part for each. */
INLINE bool has_overspent(struct thread *thread, struct point *point)
{
	if (!(point->flags & POINT_CHEAP))
		return thread->prior_debt_ns > CONTROL->burst_ns;
	return thread->gate == GATE_OPEN && thread->debt_ns - thread->prior_debt_ns > CONTROL->cheap_burst_ns;
}

/* The difference, or 0 if it is negative. Free of branches, each of which would multiply the verifier's work. */
INLINE u64 left_of(u64 amount, u64 taken)
{
	s64 left = amount - taken, sign = left >> 63;

	OPAQUE(sign);
	return left & ~sign;
}

/* Adds a hit to the thread's debt, and alerts user space if the debt is too large. */
INLINE void charge(struct thread *thread, struct point *point)
{
	u64 now = thread->now_ns, since_ns = now - thread->charged_ns;
	s64 is_cold = (s64)(COLD_AFTER_NS - since_ns) >> 63;

	OPAQUE(is_cold);
	u64 cost_ns = point->cost_ns + (CONTROL->cold_ns & is_cold);

	thread->charged_ns = now;
	thread->cost_ns += cost_ns;
	if (!CONTROL->income)
		return;
	/* After days without a call this can overflow, which at worst leaves an old debt unpaid. */
	u64 paid_ns = since_ns * CONTROL->income >> INCOME_BITS;

	thread->debt_ns = left_of(thread->debt_ns, paid_ns) + cost_ns;
	thread->prior_debt_ns = left_of(thread->prior_debt_ns, paid_ns) + cost_ns * (1 - (point->flags / POINT_CHEAP & 1));
	if (thread->until_sample--)
		return;

	/* The stride varies, so that it cannot fall in step with a loop. */
	thread->until_sample = HITS_PER_SAMPLE / 2 + (now * 0x9e3779b97f4a7c15 >> 32) % (HITS_PER_SAMPLE - 1);
	u64 passes_by = (u8)(thread->cookie >> 24) >= ROLE_SHARED_EXIT;

	thread->recent[thread->samples++ % RECENT_POINTS] = now / 1000 << 17 | passes_by << 16 | (u16)thread->cookie;

	/* Alert again only if the debt has grown since the last alert. */
	u64 debt_ns = thread->debt_ns;
	if (debt_ns < thread->alerted_debt_ns) {
		thread->alerted_debt_ns = debt_ns;
	} else if (debt_ns > thread->alerted_debt_ns + CONTROL->step_ns && has_overspent(thread, point)) {
		thread->alerted_debt_ns = debt_ns;
		u64 *known = task_storage(MAP(THREAD_OF), current_task(), NULL, 0);

		if (known)
			alert(ALERT_BUDGET, thread->slot, *known - 1);
	}
}
