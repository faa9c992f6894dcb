/* The names of Extrae's regions. A type with only a beginning and an end is one region; otherwise each value is. */
#include "readers/labels.h"
#include "readers/marker/names.h"

#define MAX_LABELS 64

int read_labels(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point || thread->slot < OVERFLOW_SLOTS)
		return 0;
	struct labels_settings *settings = (void *)point->settings;

	save_arguments(regs, thread);
	WORK->handle = (u32)user_int(thread, nth(thread, settings->type));
	WORK->count = (u32)user_int(thread, nth(thread, FRESH(settings)->count));
	WORK->name = nth(thread, FRESH(settings)->name);
	read_name(thread);
	keep_text(thread);
	give_handle(thread, event_handle(WORK->handle, 0));

	/* A constant list may not have been paged in. It then reads as 0, and the type's name stands for its values. */
	if (WORK->count == 1 || (WORK->count == 2 && !(user_word(thread, nth(thread, FRESH(settings)->values)) &&
							user_word(thread, nth(thread, FRESH(settings)->values) + 8))))
		return 0;
#pragma nounroll
	for (u64 at = 0; at < MAX_LABELS * 8 && at < WORK->count * 8; at += 8) {
		WORK->value = user_word(thread, nth(thread, FRESH(settings)->values) + at);
		WORK->name = user_word(thread, nth(thread, FRESH(settings)->names) + at);
		if (WORK->value && WORK->name) {
			read_name(thread);
			keep_text(thread);
			give_handle(thread, event_handle(WORK->handle, WORK->value));
		}
	}
	return 0;
}
