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

/* From now on the handle stands for WORK->name, unless it is shared. */
INLINE void name_handle(struct thread *thread, struct marker_settings *settings)
{
	if (is_shared(WORK->handle))
		return;
	if (FRESH(settings)->may_share) {
		reread_name(thread);
		keep_text(thread);
		WORK->value = WORK->name;
		look_up_handle(thread, WORK->handle);
		if (WORK->name != WORK->value)
			WORK->name = NAME_SITE;
	}
	give_handle(thread, WORK->handle);
}

/* A call has made a handle. Its pass, if it began one, will be ended by that. */
INLINE void learn_handle(struct thread *thread, struct marker_settings *settings)
{
	struct frame *frame = current_frame(thread);

	WORK->name = frame->kept[1];
	WORK->handle = thread->result;
	if (!settings->returns_handle)
		WORK->handle = user_word(thread, frame->kept[0]);
	WORK->handle = WORK->handle ?: SHARED_HANDLE;
	if (FRESH(settings)->action != MARK_NAME && !FRESH(settings)->indirect) {
		if (FRESH(thread)->region_depth && top_pass(thread)->name == WORK->name)
			top_pass(thread)->handle = WORK->handle;
		if (FRESH(settings)->returns_handle) {
			WORK->name = FRESH(thread)->region;
			WORK->handle = pass_handle(WORK->handle);
		}
	}
	name_handle(thread, settings);
}

/* Sets WORK's name and handle from the arguments, of which `name` is the text. */
INLINE void identify(struct thread *thread, struct marker_settings *settings, u8 name)
{
	WORK->name = name ? nth(thread, name) : 0;
	if (FRESH(settings)->indirect)
		WORK->name = user_word(thread, WORK->name);
	if (FRESH(settings)->length && WORK->name) {
		u32 length = nth(thread, FRESH(settings)->length);

		WORK->name |= length < REGION_NAME_BYTES - 1 ? (length + 1ULL) << NAME_ADDRESS_BITS : 0;
	}
	WORK->handle = WORK->name;
	if (WORK->name)
		read_name(thread);
	else if (WORK->action == MARK_EPOCH)
		WORK->name = NAME_EPOCH;

	if (FRESH(settings)->stack) {
		WORK->handle = SHARED_HANDLE - FRESH(settings)->stack;
	} else if (FRESH(settings)->handle) {
		WORK->handle = nth(thread, FRESH(settings)->handle);
		if (FRESH(settings)->action == MARK_EVENT) {
			WORK->handle = event_handle(WORK->handle, 0);
		} else if (FRESH(settings)->indirect) {
			WORK->handle = user_word(thread, WORK->handle);
			look_up_handle(thread, WORK->handle);
		} else if (!WORK->handle) {
			WORK->handle = SHARED_HANDLE;
		}
	}
}

/* Sets WORK->ended, and forgets a handle that was good for one pass. */
INLINE void free_handle(struct thread *thread, struct marker_settings *settings)
{
	WORK->ended = 0;
	if (!FRESH(settings)->frees_handle)
		return;
	WORK->key = (struct handle_key){FRESH(thread)->serial, pass_handle(WORK->handle)};
	u64 *path = map_lookup(MAP(REGION_OF), &WORK->key);

	if (path) {
		WORK->ended = *path;
		map_delete(MAP(REGION_OF), &WORK->key);
	}
}

/* The end marker may have another copy of its text. */
INLINE void reread_top_name(struct thread *thread)
{
	if (FRESH(thread)->region_depth) {
		WORK->name = top_pass(thread)->name;
		WORK->value = WORK->name;
		reread_name(thread);
		if (WORK->name != WORK->value) {
			keep_text(thread);
			top_pass(thread)->name = WORK->name;
		}
	}
}

/* Settles what a pass that begins is called, and what else may end it. */
INLINE void name_pass(struct pt_regs *regs, struct thread *thread, struct marker_settings *settings)
{
	if (settings->action == MARK_EVENT) {
		WORK->name = NAME_EVENT | (u32)nth(thread, settings->handle);
		look_up_handle(thread, WORK->handle);
		look_up_handle(thread, event_handle(nth(thread, FRESH(settings)->handle), nth(thread, FRESH(settings)->subject)));
	} else if (settings->yields) {
		WORK->handle = settings->indirect ? 0 : user_word(thread, nth(thread, settings->yields)) ?: SHARED_HANDLE;
	} else if (!WORK->name) {
		WORK->name = WORK->handle && !is_shared(WORK->handle) ? NAME_HANDLE | (WORK->handle & NAME_BITS) : NAME_SITE;
		look_up_handle(thread, WORK->handle);
		if (WORK->name == NAME_SITE)
			WORK->name = NAME_SITE | (caller_at(regs, FRESH(thread), FRESH(thread)->last_sp) & NAME_BITS);
	} else if ((WORK->name & NAME_KIND) != NAME_ADDRESS && !settings->stack && !settings->handle) {
		WORK->handle = 0; /* A buffer may hold another name by the time that it ends. */
	}
}

/* Replaces an argument by what it points to. Not 0 if that is a constant which the process has never paged in. */
INLINE long dereference(struct thread *thread, u64 number)
{
	if (!number)
		return 0;
	number--;
	OPAQUE(number);
	u64 *argument = &WORK->arguments[number & 15];

	return read_user(argument, 8, *argument);
}

/* Reduces the action to one that does not depend on the arguments. */
INLINE void choose_action(struct thread *thread, struct marker_settings *settings)
{
	u64 action = settings->action, subject = nth(thread, settings->subject);

	if (action == MARK_OWN) {
		action = (u32)subject;
		if (action > MARK_RESUME)
			action = MARK_NONE;
	} else if (action == MARK_LEVEL) {
		action = (u32)subject > 1 ? MARK_NONE : MARK_PAUSE + (u32)subject;
	} else if (action == MARK_EVENT && !subject) {
		action = MARK_END;
	} else if (action == MARK_ROOT && thread->region_depth) {
		action = MARK_NONE;
	} else if (action == MARK_UNREAD && settings->stack && thread->region_depth &&
		   top_pass(thread)->handle == SHARED_HANDLE - settings->stack) {
		action = MARK_NONE; /* It is the inside of a push that was read. */
	}
	WORK->action = action;
	bool is_phase = action == MARK_PHASE || action == MARK_EPOCH ||
			nth(thread, FRESH(settings)->kind) & FRESH(settings)->phase_bits;

	WORK->phase = is_phase ? NAME_IS_PHASE : 0;
}

#define FORWARDER_BYTES 256

/* Whether the thread's last marker made this call, as a tail call or from its own few instructions. */
INLINE bool is_forwarded(struct thread *thread, struct marker_settings *settings, struct frame *frame)
{
	if (settings->forwards || WORK->forwarded_ns != thread->marked_ns || !frame->caller)
		return false;
	return frame->caller == WORK->forwarder_caller || frame->caller - WORK->forwarder < FORWARDER_BYTES;
}

#define ENDING (1 << MARK_END | 1 << MARK_NEXT | 1 << MARK_EPOCH | 1 << MARK_EVENT)
#define BEGINNING (1 << MARK_BEGIN | 1 << MARK_PHASE | 1 << MARK_NEXT | 1 << MARK_EPOCH | 1 << MARK_EVENT | 1 << MARK_ROOT)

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
			learn_handle(thread, settings);
		return leave_tail_caller(regs, thread);
	}
	save_arguments(regs, thread);
	WORK->function = frame->function;
	frame->kept[0] = nth(thread, settings->yields);
	frame->kept[1] = 0;
	/* Such a marker's frame has nothing to hide, and no return takes it off. */
	if (settings->is_leaf)
		thread->depth--;
	if (thread->markers_cut_ns == MARKERS_OFF)
		return 0;
	if (thread->marked_ns <= thread->markers_cut_ns)
		thread->region = thread->region_depth = thread->regions_too_deep = thread->overlaps = 0;
	bool is_repeat = is_forwarded(thread, settings, frame);

	thread->marked_ns = thread->now_ns;
	if (is_repeat)
		return 0;
	if (settings->forwards) {
		WORK->forwarded_ns = thread->now_ns;
		WORK->forwarder = IP(regs);
		WORK->forwarder_caller = frame->caller;
	}
	WORK->clock_ns = thread->paused & PAUSED ? thread->paused & ~PAUSED : thread->now_ns - thread->paused;
	if (FRESH(settings)->by_reference) {
		dereference(thread, FRESH(settings)->kind);
		if (dereference(thread, FRESH(settings)->handle) || dereference(thread, FRESH(settings)->subject)) {
			count_unread(thread, true);
			return 0;
		}
	}
	choose_action(FRESH(thread), FRESH(settings));

	if (WORK->action == MARK_UNREAD) {
		count_unread(thread, false);
		return 0;
	}
	if (WORK->action == MARK_PAUSE || WORK->action == MARK_RESUME) {
		set_paused(thread, WORK->action == MARK_PAUSE);
		return 0;
	}
	if (IS_ONE_OF(WORK->action, ENDING)) {
		reread_top_name(thread);
		identify(thread, FRESH(settings), WORK->action == MARK_NEXT ? FRESH(settings)->subject : FRESH(settings)->name);
		free_handle(thread, settings);
		end_pass(thread, settings);
	}
	if (!IS_ONE_OF(WORK->action, BEGINNING | 1 << MARK_NAME))
		return 0;
	identify(thread, FRESH(settings), FRESH(settings)->name);
	if (FRESH(settings)->yields || FRESH(settings)->returns_handle) {
		keep_text(thread);
		current_frame(FRESH(thread))->kept[1] = WORK->name;
	}
	if (WORK->action != MARK_NAME) {
		name_pass(regs, thread, FRESH(settings));
		begin_pass(thread, settings);
	} else if (FRESH(settings)->handle && WORK->name) {
		keep_text(thread);
		name_handle(thread, settings);
	}
	return 0;
}
