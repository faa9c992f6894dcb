/* The program's own regions, from its markers for any tool. */
#include "readers/marker/passes.h"
#include "stack.h"

INLINE void set_paused(struct thread *thread, bool paused)
{
	struct process *process = process_at(FRESH(thread)->slot);
	u64 was = FRESH(thread)->paused;

	if (process && paused != was >> 63)
		compare_and_swap(&process->pause, was, paused ? PAUSED | WORK->clock_ns : FRESH(thread)->now_ns - WORK->clock_ns);
}

/* A call has made a handle. Its pass, if it began one, will be ended by that. */
INLINE void learn_handle(struct pt_regs *regs, struct thread *thread, struct marker_settings *settings)
{
	struct frame *frame = current_frame(thread);

	WORK->name = frame->kept[1];
	WORK->handle = RESULT(regs);
	if (!settings->returns_handle)
		WORK->handle = user_word(thread, frame->kept[0]);
	if (!WORK->handle)
		return;
	give_handle(thread, WORK->handle);
	if (FRESH(settings)->action == MARK_NAME || FRESH(settings)->indirect)
		return;
	if (FRESH(thread)->region_depth && top_pass(thread)->name == WORK->name)
		top_pass(thread)->handle = WORK->handle;
}

/* Sets WORK's name and handle from the arguments, of which `name` is the text. */
INLINE void identify(struct thread *thread, struct marker_settings *settings, u8 name)
{
	WORK->name = name ? nth(thread, name) : 0;
	WORK->handle = settings->handle ? nth(thread, settings->handle) : 0;
	if (FRESH(settings)->indirect) {
		WORK->name = user_word(thread, WORK->name);
		WORK->handle = user_word(thread, WORK->handle);
	}
	if (WORK->name) {
		WORK->handle = WORK->name;
		read_name(thread);
	} else if (WORK->action == MARK_EPOCH) {
		WORK->name = NAME_EPOCH;
	} else if (settings->action == MARK_EVENT) {
		WORK->handle = event_handle(WORK->handle, 0);
	} else if (FRESH(settings)->indirect) {
		look_up_handle(thread, WORK->handle);
	}
}

/* By now its text may have been paged in, and the end marker may have another copy of it. */
INLINE void reread_top_name(struct thread *thread)
{
	if (FRESH(thread)->region_depth && (top_pass(thread)->name & NAME_KIND) == NAME_ADDRESS) {
		WORK->name = top_pass(thread)->name & NAME_BITS;
		read_name(thread);
		top_pass(thread)->name = WORK->name;
	}
}

/* Settles what a pass that begins is called, and what else may end it. */
INLINE void name_pass(struct thread *thread, struct marker_settings *settings)
{
	if (settings->action == MARK_EVENT) {
		WORK->name = NAME_EVENT | (u32)nth(thread, settings->handle);
		look_up_handle(thread, WORK->handle);
		look_up_handle(thread, event_handle(nth(thread, FRESH(settings)->handle), nth(thread, FRESH(settings)->subject)));
	} else if (settings->indirect) {
		WORK->handle = 0;
	} else if (settings->yields) {
		WORK->handle = user_word(thread, nth(thread, settings->yields));
	} else if (!WORK->name) {
		WORK->name = NAME_HANDLE | (WORK->handle & NAME_BITS);
		look_up_handle(thread, WORK->handle);
	} else if ((WORK->name & NAME_KIND) != NAME_ADDRESS) {
		WORK->handle = 0; /* A buffer may hold another name by the time that it ends. */
	}
}

/* Reduces the action to one that does not depend on the arguments. */
INLINE void choose_action(struct thread *thread, struct marker_settings *settings)
{
	u64 action = settings->action, subject = nth(thread, settings->subject);

	if (action == MARK_OWN) {
		action = (u32)subject;
		if (action > MARK_RESUME)
			action = MARK_OWN;
	} else if (action == MARK_LEVEL) {
		u32 level = settings->by_reference ? user_int(thread, subject) : subject;

		action = level > 1 ? MARK_OWN : MARK_PAUSE + level;
	} else if (action == MARK_EVENT && !subject) {
		action = MARK_END;
	}
	WORK->action = action;
	bool is_phase = action == MARK_PHASE || action == MARK_EPOCH ||
			nth(thread, FRESH(settings)->kind) & FRESH(settings)->phase_bits;

	WORK->phase = is_phase ? NAME_IS_PHASE : 0;
}

#define IS_ONE_OF(action, set) ((set) >> ((action) & 15) & 1)
#define ENDING (1 << MARK_END | 1 << MARK_NEXT | 1 << MARK_EPOCH | 1 << MARK_EVENT)
#define BEGINNING (1 << MARK_BEGIN | 1 << MARK_PHASE | 1 << MARK_NEXT | 1 << MARK_EPOCH | 1 << MARK_EVENT)

int read_marker(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point || thread->slot < OVERFLOW_SLOTS)
		return 0;
	struct marker_settings *settings = (void *)point->settings;
	struct frame *frame = current_frame(thread);

	if (thread->returning) {
		if (frame->kept[1])
			learn_handle(regs, thread, settings);
		return leave_tail_caller(regs, thread);
	}
	save_arguments(regs, thread);
	frame->kept[0] = nth(thread, settings->yields);
	frame->kept[1] = 0;
	/* Such a marker's frame has nothing to hide, and no return takes it off. */
	if (settings->is_leaf)
		thread->depth--;
	if (thread->markers_cut_ns == MARKERS_OFF)
		return 0;
	if (thread->marked_ns <= thread->markers_cut_ns)
		thread->region = thread->region_depth = thread->regions_too_deep = thread->overlaps = 0;
	thread->marked_ns = thread->now_ns;
	WORK->clock_ns = thread->paused & PAUSED ? thread->paused & ~PAUSED : thread->now_ns - thread->paused;
	choose_action(thread, settings);

	if (WORK->action == MARK_PAUSE || WORK->action == MARK_RESUME) {
		set_paused(thread, WORK->action == MARK_PAUSE);
		return 0;
	}
	if (IS_ONE_OF(WORK->action, ENDING)) {
		reread_top_name(thread);
		identify(thread, FRESH(settings), WORK->action == MARK_NEXT ? FRESH(settings)->subject : FRESH(settings)->name);
		end_pass(thread);
	}
	if (!IS_ONE_OF(WORK->action, BEGINNING | 1 << MARK_NAME))
		return 0;
	identify(thread, FRESH(settings), FRESH(settings)->name);
	if (FRESH(settings)->yields || FRESH(settings)->returns_handle) {
		keep_text(thread);
		current_frame(FRESH(thread))->kept[1] = WORK->name;
	}
	if (WORK->action != MARK_NAME) {
		name_pass(thread, FRESH(settings));
		begin_pass(thread, settings);
	}
	return 0;
}
