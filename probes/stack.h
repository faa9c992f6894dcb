/* Keeping each thread's stack of calls true when returns go unseen, and telling whose call a call is. */
#pragma once

#include "tables.h"

#define RUN_AGAIN 0 /* in MAP_READERS, the probe program itself */
#define ADDRESS_MASK (~0ULL >> 16) /* on aarch64, the bits above may hold a return address's signature */

/* The return address of a call that is being entered. */
INLINE u64 caller_at(struct pt_regs *regs, struct thread *thread, u64 sp)
{
#if defined(__TARGET_ARCH_arm64)
	return regs->regs[30] & ADDRESS_MASK;
#else
	read_user(&thread->word, 8, sp);
	return thread->word;
#endif
}

/* A return probe swaps the return address for the kernel's trampoline, which starts a page. */
INLINE bool is_trampoline(u64 address)
{
	return address && !(address & 0xfff);
}

/* Whether a frame's call is still running, when another is entered with this stack pointer. */
INLINE bool is_live(struct pt_regs *regs, struct thread *thread, struct frame *frame, u64 sp)
{
	if (sp > frame->sp)
		return false;
	/* Such a frame hides nothing, so it is not worth a read on every call inside it. For aarch64, see was_left. */
	if (sp < frame->sp && (frame->point_flags & POINT_RUNS_USER_CODE || !RETURN_SLOT))
		return true;
	u64 caller = caller_at(regs, thread, frame->sp);

	if (!(frame->point_flags & (POINT_AT_EXITS | POINT_UNTIMED)))
		return is_trampoline(caller);
	/* A tail call, unless it is the same call made again. */
	return caller == frame->caller && (sp < frame->sp || frame->point != (thread->cookie & 0xffffff));
}

#if defined(__TARGET_ARCH_arm64)
#define MAX_RECORDS 24

/*
 * Whether an exception or a longjmp has left a call that lies above this one. There is no fixed slot to check, as there
 * is on x86-64. But each function that calls another links a record of its return address into a chain, and the last
 * record below the frame must be its own. A chain that is broken or too long proves nothing.
 */
INLINE bool was_left(struct pt_regs *regs, struct thread *thread, struct frame *frame)
{
	u64 record = regs->regs[29];

	if (thread->last_sp >= frame->sp || record >= frame->sp || frame->point_flags & POINT_RUNS_USER_CODE)
		return false;
#pragma nounroll
	for (int i = 0; record < frame->sp; i++) {
		read_user(FRESH(thread)->scratch, 16, record);
		if (i == MAX_RECORDS || thread->scratch[0] <= record)
			return false;
		record = thread->scratch[0];
	}
	u64 caller = thread->scratch[1] & ADDRESS_MASK;

	return caller != frame->caller && !is_trampoline(caller);
}
#endif

/* Counts a call whose return will not be seen. Its frame stays, with no row, to hide the calls that it makes. */
INLINE void count_untimed(struct frame *frame)
{
	struct row *row = row_of(frame);

	frame->row = 0;
	frame->point_flags |= POINT_UNTIMED;
	if (row) {
		ADD(row->untimed, 1);
		if (frame->point_flags & POINT_SIZED)
			ADD(row->unsized, 1);
	}
}

/* Drops the top frame, whose return went unseen: after a longjmp, or once its probe was taken off. */
INLINE void abandon(struct thread *thread)
{
	count_untimed(frame_at(thread, --thread->depth));
}

/* Whether a frame's call has made a tail call that has yet to return, to the call with this stack pointer. */
INLINE bool awaits_exit(struct frame *frame, u64 sp)
{
	return frame->sp == sp && (frame->point_flags & (POINT_AT_EXITS | POINT_UNTIMED)) == POINT_AT_EXITS;
}

/*
 * The last step of a return: the call that made this one as a tail call returns with it. A reader that runs at return
 * never goes back to the probe, so it takes this step itself.
 */
INLINE int leave_tail_caller(struct pt_regs *regs, struct thread *thread)
{
	OPAQUE(thread);
	if (thread->depth && awaits_exit(frame_at(thread, thread->depth - 1), thread->last_sp))
		tail_call(regs, MAP(READERS), RUN_AGAIN);
	return 0;
}

/* Whether the instruction before this return address calls a function by name, and not through a pointer. */
INLINE bool is_call_by_name(struct thread *thread, u64 caller)
{
	read_user(&thread->word, 8, caller - 8);
#if defined(__TARGET_ARCH_arm64)
	return thread->word >> 58 == 0x25; /* bl */
#else
	return (u8)(thread->word >> 24) == 0xe8 || (u16)(thread->word >> 16) == 0x15ff; /* call rel32, call *rel32(%rip) */
#endif
}

/* Whether the point's own file made this call, by name. Through a pointer it calls user code, which may tail-call. */
INLINE bool is_own_call(struct pt_regs *regs, struct thread *thread, struct point *point, u64 caller)
{
	s64 distance = caller - IP(regs);

	return distance >= point->text_start && distance < point->text_end && is_call_by_name(thread, caller);
}

/* Whether the program's own code made this call, from inside a call to a library that would otherwise hide it. */
INLINE bool is_from_callback(struct pt_regs *regs, struct thread *thread, struct point *point)
{
	u64 caller = caller_at(regs, thread, thread->last_sp), libs = 0;

	/*
	 * A callback that ends in a tail call passes on the address at which the library called it. A hidden call that
	 * ends in one may pass on the trampoline.
	 */
	if (frame_at(thread, thread->depth - 1)->point_flags & POINT_CALLS_BACK && !is_trampoline(caller) &&
	    !is_call_by_name(thread, caller))
		return true;
	struct process *process = process_at(thread->slot);
	if (!process)
		return false;

#pragma nounroll
	for (u64 i = 0; i < MAX_PROGRAM_RANGES; i++) {
		struct program_range *range = &process->program[i];
		u64 offset = caller - range->start;

		/* Free of branches, each of which would multiply the verifier's work. */
		libs |= range->libs & (s64)(~offset & (offset - range->bytes)) >> 63;
		OPAQUE(libs);
	}
	return libs & point->lib;
}

INLINE bool is_on_signal_stack(struct thread *thread, u64 sp)
{
	return sp - thread->signal_stack < thread->signal_stack_bytes;
}

/* Drops a signal handler's frames once the thread is back on its ordinary stack. All of them are counted already. */
INLINE void notice_handler_end(struct thread *thread)
{
	if (thread->interrupted && !is_on_signal_stack(thread, thread->last_sp)) {
		thread->depth = thread->interrupted;
		thread->interrupted = 0;
	}
}

/*
 * A call that begins above one in progress usually follows a longjmp, and the kernel assumes so: a return probe on it
 * makes the kernel forget the older call's return address. But it may be a signal handler's, on an alternate stack.
 */
INLINE void notice_handler_start(struct thread *thread)
{
	if (thread->interrupted || thread->last_sp <= frame_at(thread, thread->depth - 1)->sp)
		return;
	read_kernel(&FRESH(thread)->signal_stack, 8, thread->task + SAS_SS_SP_OFFSET);
	read_kernel(&FRESH(thread)->signal_stack_bytes, 8, thread->task + SAS_SS_SIZE_OFFSET);
	OPAQUE(thread);
	if (is_on_signal_stack(thread, thread->last_sp) && frame_at(thread, thread->depth - 1)->sp < thread->signal_stack)
		thread->interrupted = thread->depth;
}
