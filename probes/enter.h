/* What happens when a probed function is entered. */
#pragma once

#include "budget.h"
#include "polls.h"
#include "stack.h"
#include "stints.h"

#define IN_CALLBACK 0x2 /* beside FRAME_DELEGATE, while a frame is being made */

enum verdict { AWAIT_RETURN, LEAVE_ALONE };

/*
 * While one link replaces another, both see each call. The kernel runs the newer first, so a hit is a repeat when
 * the one before it was the same call under a later generation.
 */
INLINE bool is_repeat(struct thread *thread, u64 sp)
{
	bool repeat = thread->last_sp == sp && thread->last_cookie >> 32 > thread->cookie >> 32 &&
		      !((thread->last_cookie ^ thread->cookie) & 0xffffff);

	thread->last_cookie = thread->cookie;
	thread->last_sp = sp;
	return repeat;
}

/* Without a return, a frame can outlive its call unnoticed, so it hides only what plainly belongs to it. */
INLINE bool untimed_parent_hides(struct pt_regs *regs, struct thread *thread, struct point *point, struct frame *parent)
{
	if (parent->sp == thread->last_sp || (parent->function == point->function && parent->point_flags & POINT_BINDING))
		return true;
	s64 distance = caller_at(regs, thread, thread->last_sp) - IP(regs);

	return distance >= point->text_start && distance < point->text_end;
}

/* Where a thread has several stacks, the call that would hide this one may be parked on another. */
INLINE bool may_be_parked(struct thread *thread, struct point *point, struct frame *parent)
{
	if (!(point->flags & POINT_AT_EXITS) || !(parent->hidden & point->lib))
		return false;
	struct process *process = process_at(thread->slot);

	return process && process->flags & PROCESS_SWITCHES_STACKS;
}

/*
 * A GPU collective is only enqueued, and the host waits for the other ranks when it next waits for its GPU. This is free
 * of branches, each of which would multiply the verifier's work.
 */
INLINE u64 waits_for_ranks(struct thread *thread, struct point *point, u64 hidden)
{
	u64 is_wait = -point->outer_libs, is_outermost = (hidden & point->outer_libs) - 1;

	OPAQUE(is_wait);
	OPAQUE(is_outermost);
	return (is_wait & is_outermost) >> 63 & thread->gpu_collectives;
}

INLINE enum verdict enter(struct pt_regs *regs, u64 cookie)
{
	struct thread *thread = known_thread();
	struct process *process = thread ? process_at(thread->slot) : NULL;

	if (!process || process->serial != thread->serial) {
		thread = new_thread(regs);
		cookie = link_cookie(regs); /* so that it need not be kept on the stack meanwhile */
		if (!thread || !(process = process_at(thread->slot)))
			return LEAVE_ALONE;
	}
	u32 process_flags = process->flags;
	thread->paused = process->pause;
	thread->markers_cut_ns = process->markers_cut_ns;
	thread->gpu_collectives = process->gpu_collectives;
	struct point *point = point_of(cookie);
	if (!point || !(process_flags & PROCESS_ACTIVE) || (process_flags & point->timing_mask) != point->timing)
		return LEAVE_ALONE;
	OPAQUE(thread);
	thread->cookie = cookie;
	find_gate(thread, point);
	/* A window's link can be shared with jobs that are not sampled. They have links of their own, which stay. */
	if (thread->gate == GATE_OPEN && thread->cookie >> 32 & WINDOW_GENERATION)
		return LEAVE_ALONE;
	if (is_repeat(thread, regs->sp + point->sp_delta))
		return LEAVE_ALONE;
	thread->now_ns = clock_ns();
	charge(thread, point);
	if (thread->gate == GATE_SHUT)
		return LEAVE_ALONE;
	/* An untraced call that passes a shared exit comes here only to be charged to the budget. */
	if ((u8)(thread->cookie >> 24) >= ROLE_SHARED_EXIT)
		return LEAVE_ALONE;

	if (thread->depth) {
		notice_handler_end(thread);
		notice_handler_start(thread);
	}
	OPAQUE(thread);
#pragma nounroll
	for (int i = 0; i < MAX_DEPTH && thread->depth > thread->interrupted; i++) {
		OPAQUE(thread);
		if (is_live(regs, thread, frame_at(thread, thread->depth - 1), thread->last_sp))
			break;
		abandon(thread);
	}
#if defined(__TARGET_ARCH_arm64)
	OPAQUE(thread);
	if (thread->depth > thread->interrupted && was_left(regs, thread, frame_at(thread, thread->depth - 1)))
		abandon(thread);
#endif

	OPAQUE(thread);
	OPAQUE(point);
	u64 hidden = 0, flags = 0;
	if (thread->depth > thread->interrupted) {
		struct frame *parent = frame_at(thread, thread->depth - 1);

		if ((parent->point_flags & POINT_UNTIMED || may_be_parked(thread, point, parent)) &&
		    !untimed_parent_hides(regs, thread, point, parent)) {
			abandon(thread);
			hidden = thread->depth > thread->interrupted ? frame_at(thread, thread->depth - 1)->hidden : 0;
		} else {
			hidden = parent->hidden;
			if (parent->function == point->function && parent->point_flags & POINT_BINDING)
				flags = FRAME_DELEGATE;
			else if (parent->sp == thread->last_sp && point->flags & POINT_INNER && !(parent->point_flags & POINT_BODY))
				return LEAVE_ALONE;
		}
		if (hidden & point->lib && !flags) {
			/* A tail call has the return address of the call that made it. */
			if (frame_at(thread, thread->depth - 1)->sp == thread->last_sp || !is_from_callback(regs, thread, point))
				return LEAVE_ALONE;
			hidden = 0;
			flags = IN_CALLBACK;
		}
	}

	OPAQUE(thread);
	OPAQUE(point);
	if (thread->depth >= MAX_DEPTH) {
		struct row *row = point->flags & POINT_SILENT ? NULL : row_at(row_for(thread, point) - 1);

		if (row) {
			ADD(row->missed, 1);
			lose(thread, LOST_TOO_DEEP);
		}
		return LEAVE_ALONE;
	}
	struct frame *frame = frame_at(thread, thread->depth);
	frame->hidden = point->flags & POINT_RUNS_USER_CODE ? hidden : hidden | point->hides;
	frame->flags = flags & FRAME_DELEGATE;
	/* A callback may call the very function that runs it. */
	frame->point_flags = point->flags | flags / IN_CALLBACK * POINT_MAY_RECURSE;
	frame->point_flags |= waits_for_ranks(thread, point, hidden) * POINT_COMMUNICATES;
	frame->sp = thread->last_sp;
	frame->caller = point->flags & POINT_CALLER || !RETURN_SLOT ? caller_at(regs, thread, frame->sp) : 0;
	if (point->flags & POINT_INNER && !frame->flags && is_own_call(regs, thread, point, frame->caller))
		return LEAVE_ALONE;

	OPAQUE(thread);
	OPAQUE(point);
	OPAQUE(frame);
	frame->start_ns = thread->now_ns;
	frame->child_ns = 0;
	frame->point = thread->cookie & 0xffffff;
	frame->generation = thread->cookie >> 32;
	frame->function = point->function;
	frame->step_ns = point->step_ns;
	frame->errors = point->errors;
	frame->detail_kind = DETAIL_NONE;
	frame->row = 0;
	if (!frame->flags && !(point->flags & POINT_SILENT)) {
		frame->row = row_for(thread, point);
		OPAQUE(thread);
		OPAQUE(point);
		OPAQUE(frame);
		if (!frame->row) {
			lose(thread, LOST_TABLE_FULL);
			if ((process = process_at(thread->slot)))
				ADD(process->missed, 1);
		}
		frame->flags = (thread->paused >> 63) * FRAME_PAUSED;
		if (thread->gate == GATE_WINDOW)
			count_in_window(thread, frame);
		OPAQUE(thread);
		OPAQUE(point);
		OPAQUE(frame);
		frame->region = thread->region && thread->marked_ns > thread->markers_cut_ns ? thread->region : 0;
		count_stint(thread, frame);
		OPAQUE(thread);
		OPAQUE(point);
		OPAQUE(frame);
		if (point->flags & POINT_POLL)
			note_poll(thread, frame);
		else if (!(point->flags & POINT_CHEAP))
			thread->poll_start_ns = 0;
	}
	BARRIER();
	thread->depth++;
	if (point->flags & POINT_UNTIMED || thread->interrupted) {
		count_untimed(frame);
		/* Only a session link can decline the return probe, and a reader would not pass that answer on. */
		if (!(point->flags & (POINT_UNTIMED | POINT_AT_EXITS)))
			return LEAVE_ALONE;
	}
	if (point->reader) {
		thread->returning = false;
		tail_call(regs, MAP(READERS), point->reader);
	}
	return AWAIT_RETURN;
}
