/* Each thread's stack of open regions, kept true when its markers do not pair up. */
#pragma once

#include "readers/marker/names.h"

#define IS_ONE_OF(action, set) ((set) >> ((action) & 15) & 1)

INLINE struct pass *pass_at(struct thread *thread, u64 level)
{
	OPAQUE(level);
	return &FRESH(thread)->passes[level & (MAX_REGION_DEPTH - 1)];
}

INLINE struct pass *top_pass(struct thread *thread)
{
	return pass_at(thread, FRESH(thread)->region_depth - 1);
}

INLINE struct pass *overlapping_at(struct thread *thread, u64 index)
{
	OPAQUE(index);
	return &FRESH(thread)->overlapping[index & (OVERLAPPING_REGIONS - 1)];
}

INLINE void key_of(struct thread *thread, enum detail_kind kind, u64 path)
{
	FRESH(thread)->key = (struct detail_key){FRESH(thread)->slot, 0, kind, path};
}

INLINE void count_unpaired(struct thread *thread, u64 path, s64 markers)
{
	key_of(thread, DETAIL_UNPAIRED, path);
	struct detail *detail = detail_for(FRESH(thread));

	if (detail)
		ADD(detail->calls, markers);
}

/* Counts a marker that could not be read. If it `may_end` a region, the others' numbers are in doubt. */
INLINE void count_unread(struct thread *thread, bool may_end)
{
	key_of(thread, DETAIL_UNREAD, may_end);
	FRESH(thread)->key.function = WORK->function;
	struct detail *detail = detail_for(FRESH(thread));

	if (detail)
		ADD(detail->calls, 1);
}

/* Puts the innermost pass, which ends now, in the timeline. */
INLINE void log_pass(struct thread *thread)
{
#ifdef TIMELINE
	if (FRESH(thread)->now_ns - top_pass(thread)->began_ns < CONTROL->slower_than_ns)
		return;
	struct call *call = ring_reserve(MAP(TIMELINE), sizeof(*call), 0);

	if (!call) {
		lose(thread, LOST_TIMELINE_FULL);
		return;
	}
	call->start_ns = top_pass(thread)->began_ns;
	call->duration_ns = FRESH(thread)->now_ns - top_pass(thread)->began_ns;
	call->detail_kind = DETAIL_REGION;
	call->detail_id = top_pass(thread)->name;
	call->result = FRESH(thread)->region_depth - 1 - WORK->level; /* not 0 if the region around it ends it */
	call->serial = FRESH(thread)->serial;
	call->tid = FRESH(thread)->tid;
	ring_submit(call, NO_WAKEUP);
#endif
}

INLINE struct region *region_of(struct thread *thread, struct pass *pass)
{
	key_of(thread, DETAIL_REGION, pass->path);
	return pass->flags & PASS_UNRECORDED ? NULL : map_lookup(MAP(DETAILS), &FRESH(thread)->key);
}

INLINE bool is_ended_by(struct thread *thread, struct pass *pass)
{
	return pass->name == WORK->name || (WORK->handle && pass->handle == WORK->handle);
}

/* An end marker that matches nothing on the stack. Some tools let regions overlap. */
INLINE void end_overlapping(struct thread *thread, struct marker_settings *settings)
{
#pragma nounroll
	for (u64 back = 1; back <= OVERLAPPING_REGIONS && back <= FRESH(thread)->overlaps; back++) {
		struct pass *pass = overlapping_at(thread, FRESH(thread)->overlaps - back);

		if (pass->start_ns && is_ended_by(thread, pass)) {
			struct region *region = region_of(thread, pass);

			if (region)
				ADD(region->total_ns, WORK->clock_ns - FRESH(pass)->start_ns);
			WORK->level = FRESH(pass)->flags & PASS_UNRECORDED ? 0 : FRESH(pass)->path;
			FRESH(pass)->start_ns = 0;
			count_unpaired(thread, WORK->level, -1);
			return;
		}
	}
	if (WORK->action == MARK_EPOCH || WORK->action == MARK_EVENT)
		return;
	if (FRESH(thread)->regions_too_deep)
		FRESH(thread)->regions_too_deep--;
	else if (!FRESH(settings)->is_optional)
		count_unpaired(thread, WORK->ended, 1);
}

/* Ends the innermost pass with WORK's name or handle, and those inside it. With neither, ends the innermost. */
INLINE void end_pass(struct thread *thread, struct marker_settings *settings)
{
	if (FRESH(thread)->regions_too_deep && (is_shared(WORK->handle) || !(WORK->name | WORK->handle))) {
		FRESH(thread)->regions_too_deep--;
		return;
	}
	WORK->level = FRESH(thread)->region_depth;
#pragma nounroll
	for (int i = 0; i <= MAX_REGION_DEPTH; i++) {
		if (!WORK->level) {
			end_overlapping(thread, settings);
			return;
		}
		if (is_ended_by(thread, pass_at(thread, --WORK->level)) || !(WORK->name | WORK->handle))
			break;
	}
	struct pass *pass = pass_at(thread, WORK->level);
	if (pass->reentries) {
		/* Its time is part of the outer pass's. */
		pass->reentries--;
		struct region *region = region_of(thread, pass);

		if (region && !(FRESH(thread)->paused & PAUSED))
			ADD(region->calls, 1);
		return;
	}

#pragma nounroll
	for (int i = 0; i < MAX_REGION_DEPTH && FRESH(thread)->region_depth > WORK->level; i++) {
		struct region *region = region_of(thread, top_pass(thread));

		pass = top_pass(thread);
		if (region && WORK->clock_ns > pass->start_ns) {
			ADD(region->total_ns, WORK->clock_ns - pass->start_ns);
			ADD(region->calls, 1);
			log_pass(thread);
		}
		pass = top_pass(thread);
		if (--FRESH(thread)->region_depth > WORK->level && !(pass->flags & PASS_LAPSES)) {
			pass->start_ns = WORK->clock_ns;
			*overlapping_at(thread, FRESH(thread)->overlaps++) = *pass;
			count_unpaired(thread, pass->flags & PASS_UNRECORDED ? 0 : pass->path, 1 + pass->reentries);
		}
	}
	FRESH(thread)->regions_too_deep = 0;
	FRESH(thread)->region = FRESH(thread)->region_depth ? top_pass(thread)->path : 0;
}

/* Makes the record of the region that thread->key names, if it is new. False if there is no room. */
INLINE bool has_record(struct thread *thread, struct marker_settings *settings)
{
	if (map_lookup(MAP(DETAILS), &FRESH(thread)->key))
		return true;
	struct process *process = process_at(FRESH(thread)->slot);
	if (!process || process->regions >= REGIONS_OF_A_PROCESS) {
		lose(thread, LOST_REGIONS_FULL);
		return false;
	}
	ADD(process->regions, 1);
	if (FRESH(settings)->name)
		keep_text(thread);
	WORK->fresh = (struct region){0, 0, WORK->name | WORK->phase, FRESH(thread)->region};
	return add_detail(thread, &WORK->fresh);
}

/*
 * A region that begins directly inside itself takes no new level. Nor, once the stack is half full, does any that is
 * open already, unless its end will not say which it is. So neither recursion nor forgotten ends can fill it.
 */
INLINE void begin_pass(struct thread *thread, struct marker_settings *settings)
{
#pragma nounroll
	for (u64 back = 1; back <= MAX_REGION_DEPTH && back <= FRESH(thread)->region_depth; back++) {
		struct pass *open = pass_at(thread, FRESH(thread)->region_depth - back);

		if (FRESH(thread)->regions_too_deep && is_shared(WORK->handle))
			break;
		if (open->name == WORK->name && open->handle == WORK->handle) {
			open->reentries++;
			return;
		}
		if (FRESH(thread)->region_depth < MAX_REGION_DEPTH / 2 || is_shared(WORK->handle) ||
		    (FRESH(settings)->name && FRESH(settings)->handle))
			break;
	}
	if (FRESH(thread)->region_depth >= MAX_REGION_DEPTH) {
		FRESH(thread)->regions_too_deep++;
		lose(thread, LOST_TOO_DEEP);
		return;
	}
	key_of(thread, DETAIL_REGION, mix(mix(FRESH(thread)->region, 1), WORK->name | WORK->phase) | 1);
	bool recorded = has_record(thread, settings);
	if (recorded)
		FRESH(thread)->region = FRESH(thread)->key.id;

	struct pass *pass = pass_at(thread, FRESH(thread)->region_depth);
	pass->name = WORK->name;
	pass->handle = WORK->handle;
	pass->path = FRESH(thread)->region;
	pass->start_ns = WORK->clock_ns;
	pass->began_ns = FRESH(thread)->now_ns;
	pass->reentries = 0;
	pass->flags = IS_ONE_OF(WORK->action, 1 << MARK_EPOCH | 1 << MARK_ROOT) * PASS_LAPSES | (recorded ? 0 : PASS_UNRECORDED);
	BARRIER();
	FRESH(thread)->region_depth++;
}
