/* What happens when a probed function returns. */
#pragma once

#include "buckets.h"
#include "stack.h"
#include "stints.h"

INLINE bool is_benign(struct frame *frame)
{
	struct point *point = point_of(frame->point);

	return point && frame->result == point->benign;
}

INLINE bool has_failed(struct frame *frame, u64 result)
{
	switch (frame->errors) {
	case ERRORS_NONZERO:
	case ERRORS_NEGATIVE:
		return (frame->errors == ERRORS_NONZERO ? (s32)result : (s32)result < 0) && !is_benign(frame);
	case ERRORS_NULL:
		return !result;
	case ERRORS_MINUS_ONE:
		return !~result;
	}
	return false;
}

/* The call's duration is in thread->word. */
INLINE void add_to(struct detail *detail, struct thread *thread, struct frame *frame)
{
	ADD(detail->calls, 1);
	ADD(detail->total_ns, thread->word);
	if (frame->flags & FRAME_SIZED)
		ADD(detail->bytes, frame->bytes);
	else if (frame->point_flags & POINT_SIZED)
		ADD(detail->unsized, 1);
}

/* Counts the call under the kind and ID in thread->key. */
INLINE void count_detail(struct thread *thread, struct frame *frame)
{
	struct detail *detail = detail_for(thread);

	if (detail)
		add_to(detail, thread, frame);
}

/* Whether this value, which is not 0, is the first that any thread has offered for a field. */
INLINE bool is_first(u64 *field, u64 value)
{
	if (!*field)
		compare_and_swap(field, 0, value);
	return *(volatile u64 *)field == value;
}

INLINE void count_caller(struct thread *thread, struct frame *frame, struct row *row)
{
	if (frame->caller && is_first(&row->first_caller, frame->caller)) {
		add_to(&row->at_first_caller, thread, frame);
	} else {
		thread->key.kind = DETAIL_CALLER;
		thread->key.id = frame->caller;
		count_detail(thread, frame);
	}
}

INLINE void count_party(struct thread *thread, struct frame *frame)
{
	if (!frame->row || frame->flags & FRAME_PAUSED)
		return;
	thread->key.kind = DETAIL_PARTY;
	thread->key.id = frame->party;
	thread->word += thread->poll_gap_ns * (frame->point_flags / POINT_POLL & 1);
	struct detail *detail = detail_for(thread);

	if (detail) {
		ADD(detail->calls, 1);
		ADD(detail->total_ns, thread->word);
	}
}

INLINE void count_size(struct thread *thread, struct frame *frame, struct row *row)
{
	u64 bucket = bucket_of(frame->bytes, 0, SIZE_BUCKETS);
	u32 inverted_ns = thread->word >> 32 ? 0 : ~(u32)thread->word;

	if (inverted_ns > row->inverted_fastest_ns[bucket])
		row->inverted_fastest_ns[bucket] = inverted_ns;
	ADD(row->sizes[bucket], 1);
	ADD(row->bytes, frame->bytes);
}

INLINE void count_row(struct thread *thread, struct frame *frame, struct row *row)
{
	/* The extremes come first: user space looks for buckets only between them. */
	raise_to(&row->inverted_min_ns, ~thread->word);
	raise_to(&row->max_ns, thread->word);
	ADD(row->total_ns, thread->word);
	row->last_end_ns = thread->now_ns;
	/* Free of branches, each of which would multiply the verifier's work. */
	u64 communicates = frame->point_flags / POINT_COMMUNICATES & 1;

	thread->communicated_ns += thread->word * communicates;
	thread->communications += communicates & ~(frame->point_flags / POINT_CHEAP | frame->point_flags / POINT_POLL);
	if (frame->child_ns)
		ADD(row->child_ns, frame->child_ns);
	if (frame->flags & FRAME_IN_WINDOW)
		ADD(row->window_ns, thread->word);
	if (frame->flags & FRAME_SIZED) {
		count_size(thread, frame, row);
	} else if (frame->point_flags & POINT_SIZED) {
		ADD(row->unsized, 1);
	}
	ADD(row->latency[bucket_of(thread->word, LATENCY_SUB_BITS, LATENCY_BUCKETS)], 1);
}

/* The time of a call inside another of the same function is part of that one's. Its own time stays. */
INLINE void discount_recursion(struct thread *thread, struct row *row)
{
	u64 found = 0;

#pragma nounroll
	for (u64 level = 0; level < MAX_DEPTH; level++) {
		struct frame *outer = frame_at(thread, level);

		/* Free of branches, each of which would multiply the verifier's work. */
		found |= ((u64)(outer->function ^ thread->key.function) - 1) & -(u64)outer->row & (level - thread->depth);
		OPAQUE(found);
	}
	if (found >> 63) {
		ADD(row->total_ns, -thread->word);
		ADD(row->child_ns, -thread->word);
		thread->word = 0;
	}
}

/* A function that keeps failing mostly fails in one way, which then needs no look-up. */
INLINE void count_error(struct thread *thread, struct frame *frame, struct row *row)
{
	if (!(frame->point_flags & POINT_STATUS)) {
		ADD(row->errors, 1);
	} else if (is_first(&row->first_error, 1ULL << 32 | (u32)frame->result)) {
		ADD(row->first_error_calls, 1);
	} else {
		ADD(row->errors, 1);
		thread->key.kind = DETAIL_ERROR;
		thread->key.id = (u32)frame->result;
		count_detail(thread, frame);
	}
}

INLINE void log_call(struct thread *thread, struct frame *frame)
{
#ifdef TIMELINE
	if (thread->word < CONTROL->slower_than_ns || frame->flags & FRAME_VALUE_LATE)
		return;
	struct call *call = ring_reserve(MAP(TIMELINE), sizeof(*call), 0);

	if (!call) {
		lose(thread, LOST_TIMELINE_FULL);
		return;
	}
	call->start_ns = thread->now_ns - thread->word;
	call->duration_ns = thread->word;
	call->caller = frame->caller;
	call->bytes = frame->bytes;
	call->detail_id = frame->detail_id;
	call->value = frame->value;
	call->serial = thread->serial;
	call->tid = thread->tid;
	call->peer = frame->peer;
	call->tag = frame->tag;
	call->result = frame->result;
	call->function = frame->function;
	call->flags = frame->flags;
	call->detail_kind = frame->detail_kind;
	ring_submit(call, NO_WAKEUP);
#endif
}

/* A binding's call is the call inside it, seen from the user's line. */
INLINE void hand_to_binding(struct frame *binding, struct frame *frame)
{
	binding->flags = (binding->flags & (FRAME_DELEGATE | FRAME_IN_WINDOW | FRAME_PAUSED)) | (frame->flags & ~FRAME_DELEGATE);
	binding->point_flags |= frame->point_flags & (POINT_SIZED | POINT_STATUS);
	binding->bytes = frame->bytes;
	binding->detail_kind = frame->detail_kind;
	binding->detail_id = frame->detail_id;
	binding->value = frame->value;
	binding->party = frame->party;
	binding->peer = frame->peer;
	binding->tag = frame->tag;
	binding->result = frame->result;
}

/* At a shared exit: whether the call that leaves is none of the thread's traced calls. */
INLINE bool is_passing_by(struct pt_regs *regs)
{
	struct thread *thread = known_thread();

	return !thread || !thread->depth || frame_at(thread, thread->depth - 1)->sp > regs->sp;
}

/* Whether the call that leaves returns to this frame's caller. If not, the frame was left by a longjmp. */
INLINE bool returns_to_caller(struct pt_regs *regs, struct thread *thread, struct frame *frame)
{
	u64 address = IP(regs);

	OPAQUE(address);
	if ((u8)(thread->cookie >> 24) >= ROLE_EXIT)
		address = caller_at(regs, thread, thread->last_sp);
	return address == frame->caller;
}

/* The call goes on where no probe will see it return. So do the calls that led to it by tail calls. */
INLINE void lose_sight(struct pt_regs *regs, struct thread *thread, struct frame *frame)
{
	struct frame *parent = frame_at(thread, thread->depth - 2);

	count_untimed(frame);
	if (thread->depth > 1 && awaits_exit(parent, thread->last_sp)) {
		parent->hidden |= frame->hidden;
		thread->depth--;
		tail_call(regs, MAP(READERS), RUN_AGAIN);
	}
}

/* An exit may lie before the function drops its frame and moves its result into place. */
INLINE void look_past_epilogue(struct pt_regs *regs, struct thread *thread)
{
	struct point *point = point_of(thread->cookie);

	if (!point || !point->exit_sp_delta)
		return;
	thread->last_sp += point->exit_sp_delta;
	/* The verifier allows no variable offset into the registers, so they are read by their address. */
	thread->word = (u64)regs;
	read_kernel(&FRESH(thread)->result, 8, *(volatile u64 *)&thread->word + (point->exit_result & ~7));
	thread->result &= ~0ULL >> (point->exit_result & 1) * 32;
}

/* A step can be quicker than it was in calibration, so a little of the time is always left. */
INLINE u64 without_step(struct frame *frame, u64 time_ns)
{
	u64 most_ns = time_ns - time_ns / 16;

	return time_ns - (frame->step_ns < most_ns ? frame->step_ns : most_ns);
}

/* `sp` is the stack pointer that the function was entered with, unless its exit lies before its epilogue. */
INLINE void leave(struct pt_regs *regs, u64 cookie, u64 sp)
{
	struct thread *thread = known_thread();

	if (!thread || !thread->depth)
		return;
	thread->now_ns = clock_ns();
	thread->cookie = cookie;
	thread->last_sp = sp;
	thread->result = RESULT(regs);
	if ((u8)(thread->cookie >> 24) == ROLE_EXIT)
		look_past_epilogue(regs, thread);
	OPAQUE(thread);
	notice_handler_end(thread);
	if (thread->depth <= thread->interrupted)
		return;

	/*
	 * A tail call shares its caller's stack pointer, so a return is matched by its point as well. But a call that is
	 * timed at its exits may leave by another function's.
	 */
	struct frame *frame = frame_at(thread, thread->depth - 1);
#pragma nounroll
	for (int i = 0; frame->sp != thread->last_sp || frame->point != (thread->cookie & 0xffffff); i++) {
		if (i == MAX_DEPTH || frame->sp > thread->last_sp)
			return;
		if (frame->sp == thread->last_sp && !(frame->point_flags & POINT_UNTIMED))
			break;
		abandon(thread);
		if (thread->depth <= thread->interrupted)
			return;
		frame = frame_at(thread, thread->depth - 1);
	}
	OPAQUE(thread);
	OPAQUE(frame);
	u8 role = thread->cookie >> 24;
	if (role >= ROLE_SHARED_EXIT || frame->point != (thread->cookie & 0xffffff)) {
		if (!awaits_exit(frame, thread->last_sp) || !returns_to_caller(regs, thread, frame)) {
			if (frame->point_flags & (POINT_AT_EXITS | POINT_UNTIMED))
				abandon(thread);
			return;
		}
		thread->cookie = thread->cookie >> 24 << 24 | frame->point;
	}
	OPAQUE(thread);
	OPAQUE(frame);
	role = thread->cookie >> 24;
	if (role == ROLE_TAIL_CALL || role == ROLE_SHARED_TAIL_CALL) {
		lose_sight(regs, thread, frame);
		return;
	}
	thread->depth--;
	thread->word = without_step(frame, thread->now_ns - frame->start_ns);
	if (!(frame->point_flags & POINT_AT_EXITS))
		frame->caller = IP(regs);
	if (!(frame->point_flags & POINT_BINDING)) {
		frame->result = thread->result;
		if (has_failed(frame, thread->result))
			frame->flags |= FRAME_FAILED;
	}
	if (frame->point_flags & (POINT_POLL | POINT_CHEAP)) {
		thread->poll_end_ns = thread->now_ns;
		if (frame->point_flags & POINT_POLL)
			thread->poll_caller = frame->caller;
	}
	if (thread->depth) {
		struct frame *parent = frame_at(thread, thread->depth - 1);

		parent->child_ns += frame->row ? thread->word : frame->child_ns;
		if (frame->flags & FRAME_DELEGATE)
			hand_to_binding(parent, frame);
	}

	OPAQUE(thread);
	OPAQUE(frame);
	thread->key.slot = thread->slot;
	thread->key.function = frame->function;
	struct row *row = row_of(frame);
	if (row) {
		count_row(thread, frame, row);
		if (ends_a_stint(frame)) {
			thread->stint_start_ns = thread->now_ns;
			thread->stint_caller = frame->caller;
		}
		OPAQUE(thread);
		OPAQUE(frame);
		log_call(thread, frame);
		if (frame->point_flags & POINT_MAY_RECURSE)
			discount_recursion(thread, row);
		OPAQUE(thread);
		OPAQUE(frame);
		count_caller(thread, frame, row);
		OPAQUE(thread);
		OPAQUE(frame);
		if (frame->flags & FRAME_FAILED)
			count_error(thread, frame, row);
		OPAQUE(thread);
		OPAQUE(frame);
		if (frame->region) {
			thread->key.kind = DETAIL_IN_REGION;
			thread->key.id = frame->region;
			count_detail(thread, frame);
		}
	} else if (frame->point_flags & POINT_BODY && !(thread->paused & PAUSED)) {
		frame->detail_kind = DETAIL_BODY;
		frame->detail_id = (u64)frame->point << 32 | thread->tid;
		thread->word -= frame->child_ns < thread->word ? frame->child_ns : thread->word;
	} else {
		frame->detail_kind = DETAIL_NONE;
	}
	OPAQUE(thread);
	OPAQUE(frame);
	if (frame->detail_kind) {
		thread->key.kind = frame->detail_kind;
		thread->key.id = frame->detail_id;
		count_detail(thread, frame);
	}
	OPAQUE(thread);
	OPAQUE(frame);
	if (frame->flags & FRAME_PARTY)
		count_party(thread, frame);
	OPAQUE(thread);
	OPAQUE(frame);
	struct point *point = frame->point_flags & POINT_READ_RETURN ? point_of(thread->cookie) : NULL;

	if (point) {
		thread->returning = true;
		tail_call(regs, MAP(READERS), point->reader);
	}
	leave_tail_caller(regs, thread);
}
