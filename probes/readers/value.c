/* Logs one value for each call, in a histogram and for the timeline, and then runs the function's own reader. */
#include "leave.h"
#include "readers/common.h"
#include "readers/value.h"

#define STRING_PIECE 1024
#define STRING_PIECES 64

/* These turn frame->value from an address into what is there. They leave it alone if that cannot be read. */
INLINE bool value_pointee(struct thread *thread, struct value_settings *settings, struct frame *frame)
{
	if (read_user(thread->scratch, settings->bytes & 15, frame->value))
		return false;
	frame->value = thread->scratch[0];
	return true;
}

INLINE bool value_strlen(struct thread *thread, struct frame *frame)
{
#pragma nounroll
	for (u64 length = 0; length < STRING_PIECES * STRING_PIECE; length += STRING_PIECE) {
		long copied = read_user_string(FRESH(thread)->scratch, STRING_PIECE + 1, FRESH(frame)->value + length);

		if (copied <= 0)
			return false;
		if (copied <= STRING_PIECE) {
			frame->value = length + copied - 1;
			return true;
		}
	}
	return false;
}

INLINE bool value_pid(struct thread *thread, struct frame *frame)
{
	if (!CONTROL->pid_namespace_inode)
		thread->scratch[0] = current_pid_tgid();
	else if (namespace_pid_tgid(CONTROL->pid_namespace_device, CONTROL->pid_namespace_inode, thread->scratch, 8))
		return false;
	frame->value = thread->scratch[0] >> 32;
	return true;
}

INLINE bool value_fetch(struct pt_regs *regs, struct thread *thread, struct value_settings *settings, struct frame *frame)
{
	switch (settings->source) {
	case VALUE_POINTEE:
		return value_pointee(thread, settings, frame);
	case VALUE_STRLEN:
		return value_strlen(thread, frame);
	case VALUE_PID:
		return value_pid(thread, frame);
	case VALUE_RESULT:
		frame->value = thread->result;
		return thread->returning;
	}
	return true;
}

INLINE bool value_log(struct pt_regs *regs, struct thread *thread, struct value_settings *settings, struct frame *frame)
{
	if (!value_fetch(regs, thread, settings, frame))
		return false;
	OPAQUE(thread);
	OPAQUE(settings);
	OPAQUE(frame);
	/* What lies above a narrow argument in its register is undefined. */
	u64 spare_bits = (64 - 8 * settings->bytes) & 63;

	frame->value <<= spare_bits;
	frame->value = settings->is_signed ? (u64)((s64)frame->value >> spare_bits) : frame->value >> spare_bits;
	frame->flags |= FRAME_VALUE;
	thread->key.slot = thread->slot;
	thread->key.function = frame->function;
	thread->key.kind = DETAIL_VALUE;
	thread->key.id = settings->is_signed && (s64)frame->value < 0 ? 0 : bucket_of(frame->value, 0, SIZE_BUCKETS);
	struct detail *detail = detail_for(FRESH(thread));

	if (detail)
		ADD(detail->calls, 1);
	return true;
}

int read_value(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point)
		return 0;
	struct value_settings *settings = (void *)&point->settings[VALUE_SETTINGS_WORD];
	struct frame *frame = current_frame(thread);

	if (thread->returning) {
		if (frame->flags & FRAME_VALUE_LATE) {
			value_log(regs, FRESH(thread), FRESH(settings), FRESH(frame));
			FRESH(frame)->flags &= ~FRAME_VALUE_LATE;
			FRESH(thread)->word = FRESH(thread)->now_ns - FRESH(frame)->start_ns;
			log_call(FRESH(thread), FRESH(frame));
		}
	} else if (thread->slot >= OVERFLOW_SLOTS && !(thread->paused & PAUSED) &&
		   !save_arguments_to(regs, FRESH(thread), frame, settings->argument)) {
		FRESH(frame)->value = nth(FRESH(thread), FRESH(settings)->argument);
		/* We cannot page memory in, and a constant is often untouched until the call itself reads it. */
		if (!value_log(regs, FRESH(thread), FRESH(settings), FRESH(frame)) && FRESH(settings)->steady && frame->row)
			FRESH(frame)->flags |= FRAME_VALUE_LATE;
	}
	OPAQUE(thread);
	OPAQUE(settings);
	if (settings->next && (!thread->returning || settings->next_at_return))
		tail_call(regs, MAP(READERS), settings->next);
	return thread->returning ? leave_tail_caller(regs, thread) : 0;
}
