/* Turning a marker's text or handle into a name. */
#pragma once

#include "readers/common.h"
#include "readers/marker.h"

#define REGION_NAME_WORDS (REGION_NAME_BYTES / 8)

struct marker_work {
	u64 arguments[16];
	struct handle_key key;
	struct region fresh;
	u64 function;
	u64 action;
	u64 name;
	u64 handle;
	u64 phase;
	u64 clock_ns;
	u64 level;
	u64 ended; /* the path of the region that an end marker means, if its handle says so */
	u64 count;
	u64 value;
	u64 text[REGION_NAME_WORDS];
	u64 forwarded_ns; /* of the last marker that `forwards`. Other readers overwrite these, and it then matches no time */
	u64 forwarder;
	u64 forwarder_caller;
};

_Static_assert(sizeof(struct marker_work) <= sizeof(((struct thread *)0)->scratch), "the scratch space is too small");
_Static_assert(sizeof(struct region) == sizeof(struct detail), "a region is kept among the details");

#define WORK ((struct marker_work *)FRESH(thread)->scratch)

INLINE u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 32;
}

/* The handle of an Extrae type, for a value of 0, or of one of its values. */
INLINE u64 event_handle(u32 type, u64 value)
{
	return mix(mix(NAME_EVENT, type), value);
}

/* What a handle that is good for one pass is kept under. It stands for the pass's path, as any thread may end it. */
INLINE u64 pass_handle(u64 handle)
{
	return mix(NAME_HANDLE, handle);
}

/* Whether regions of any name may have this handle. Only their order then tells which one a marker ends. */
INLINE bool is_shared(u64 handle)
{
	return handle >= SHARED_HANDLE - MAX_STACKS;
}

/* Sets WORK->name, from the text at the address that it holds. A probe cannot page that in, but user space can. */
INLINE void read_name(struct thread *thread)
{
	__builtin_memset(WORK->text, 0, REGION_NAME_BYTES);
	u64 bytes = (((WORK->name >> NAME_ADDRESS_BITS) - 1) & (REGION_NAME_BYTES - 1)) + 1;

	if (read_user_string(WORK->text, bytes, WORK->name & ((1ULL << NAME_ADDRESS_BITS) - 1)) < 0) {
		WORK->name = NAME_ADDRESS | (WORK->name & NAME_BITS);
		return;
	}
	u64 hash = 0, *text = WORK->text;
#pragma nounroll
	for (int i = 0; i < REGION_NAME_WORDS; i++)
		hash = mix(hash, text[i]);
	WORK->name = NAME_TEXT | (hash & NAME_BITS);
}

/* A text that could not be read may have been paged in since. */
INLINE void reread_name(struct thread *thread)
{
	if ((WORK->name & NAME_KIND) == NAME_ADDRESS) {
		WORK->name &= NAME_BITS;
		read_name(thread);
	}
}

/* Keeps the text that read_name has just read. */
INLINE void keep_text(struct thread *thread)
{
	if ((WORK->name & NAME_KIND) != NAME_TEXT || map_lookup(MAP(REGION_NAMES), &WORK->name))
		return;
	struct process *process = process_at(FRESH(thread)->slot);

	if (process && process->region_names < NAMES_OF_A_PROCESS) {
		ADD(process->region_names, 1);
		map_update(MAP(REGION_NAMES), &WORK->name, WORK->text, ONLY_IF_NEW);
	}
}

/* From now on, the handle stands for WORK->name. */
INLINE void give_handle(struct thread *thread, u64 handle)
{
	WORK->key = (struct handle_key){FRESH(thread)->serial, handle};
	map_update(MAP(REGION_OF), &WORK->key, &WORK->name, 0);
}

/* Sets WORK->name if the handle has one. */
INLINE void look_up_handle(struct thread *thread, u64 handle)
{
	WORK->key = (struct handle_key){FRESH(thread)->serial, handle};
	u64 *name = map_lookup(MAP(REGION_OF), &WORK->key);

	if (name)
		WORK->name = *name;
}
