/*
 * What a reader starts from. A reader is a program, readers/NAME.c with a function read_NAME, that the probe
 * tail-calls once the call's frame is on the stack. It fills in the frame's bytes, peer, tag and detail, and returns 0.
 * Its settings record, struct NAME_settings in readers/NAME.h, is the point's `settings`.
 */
#pragma once

#include "tables.h"

/* The frame of the call that is being entered or, if thread->returning, that has just returned. */
INLINE struct frame *current_frame(struct thread *thread)
{
	return frame_at(thread, thread->depth - 1 + thread->returning);
}

/* Puts the arguments that are passed in registers at the start of thread->scratch. */
INLINE void save_arguments(struct pt_regs *regs, struct thread *thread)
{
	thread->scratch[0] = ARGUMENT_0(regs);
	thread->scratch[1] = ARGUMENT_1(regs);
	thread->scratch[2] = ARGUMENT_2(regs);
	thread->scratch[3] = ARGUMENT_3(regs);
	thread->scratch[4] = ARGUMENT_4(regs);
	thread->scratch[5] = ARGUMENT_5(regs);
#if defined(__TARGET_ARCH_arm64)
	thread->scratch[6] = regs->regs[6];
	thread->scratch[7] = regs->regs[7];
#endif
}

/* Puts the others, up to the sixteenth, after them. Returns 0 on success. */
INLINE long save_stack_arguments(struct thread *thread, struct frame *frame)
{
	return read_user(&thread->scratch[REGISTER_ARGUMENTS], (16 - REGISTER_ARGUMENTS) * 8, frame->sp + RETURN_SLOT);
}

INLINE u64 argument(struct thread *thread, u64 index)
{
	OPAQUE(index);
	return thread->scratch[index & 15];
}
