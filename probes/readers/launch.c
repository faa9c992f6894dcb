/* Which GPU kernel a launch is of. A launch has only a handle, so the calls that yield handles are read too. */
#include "readers/common.h"
#include "readers/launch.h"
#include "stack.h"

#define NAME_WORDS (KERNEL_NAME_BYTES / 8)
#define HASHED_PIECES 3 /* a name is kept to its first piece, but templates often differ only later */

struct launch_work {
	u64 arguments[16];
	struct handle_key key;
	u64 id;
	u64 name[NAME_WORDS];
};

_Static_assert(sizeof(struct launch_work) <= sizeof(((struct thread *)0)->scratch), "the scratch space is too small");

/* Keeps the name at this address, and leaves its ID in work->id. False if it cannot be read. */
INLINE bool launch_keep_name(struct launch_work *work, u64 address)
{
	work->id = 0;
#pragma nounroll
	for (int piece = 0; piece < HASHED_PIECES; piece++) {
		__builtin_memset(work->name, 0, sizeof(work->name));
		long length = read_user_string(work->name, KERNEL_NAME_BYTES, address + piece * (KERNEL_NAME_BYTES - 1));
		if (length < 0)
			return false;
		u64 hash = work->id;
#pragma nounroll
		for (int i = 0; i < NAME_WORDS; i++) {
			hash = (hash ^ work->name[i]) * 0x9e3779b97f4a7c15;
			hash ^= hash >> 32;
		}
		work->id = hash | KERNEL_IS_NAMED;
		if (length < KERNEL_NAME_BYTES)
			break;
	}
	read_user_string(work->name, KERNEL_NAME_BYTES, address);
	map_update(MAP(KERNEL_NAMES), &work->id, work->name, 0);
	return true;
}

/* Leaves the ID in work->id. A handle that we did not see being made stands for itself, and gives false. */
INLINE bool launch_look_up(struct launch_work *work, u64 handle)
{
	work->key.handle = handle;
	u64 *id = map_lookup(MAP(KERNEL_OF), &work->key);

	work->id = id ? *id : work->key.handle & ~KERNEL_IS_NAMED;
	return id;
}

int read_launch(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point)
		return 0;
	struct launch_settings *settings = (void *)point->settings;
	struct launch_work *work = (void *)thread->scratch;
	struct frame *frame = current_frame(thread);

	work->key.serial = thread->serial;
	if (!thread->returning) {
		save_arguments(regs, thread);
		u64 subject = nth(thread, settings->name ?: settings->kernel);

		if (settings->yields) {
			frame->kept[0] = nth(thread, settings->yields);
			frame->kept[1] = subject;
			return 0;
		}
		if (launch_look_up(work, settings->indirect ? user_word(thread, subject) : subject) || !settings->from_stub)
			frame->detail_id = work->id;
		else
			frame->detail_id = caller_at(regs, thread, frame->sp);
		frame->detail_kind = DETAIL_KERNEL;
		return 0;
	}

	if (frame->flags & FRAME_FAILED)
		return leave_tail_caller(regs, thread);
	bool is_known = true;

	if (settings->name)
		is_known = launch_keep_name(work, frame->kept[1]);
	else
		launch_look_up(work, frame->kept[1]);
	/* Finding these again keeps them off the stack. */
	OPAQUE(thread);
	work = (void *)thread->scratch;
	work->key.handle = user_word(thread, current_frame(thread)->kept[0]);
	if (!is_known)
		work->id = work->key.handle & ~KERNEL_IS_NAMED; /* not the name that it had before */
	if (work->key.handle)
		map_update(MAP(KERNEL_OF), &work->key, &work->id, 0);
	return leave_tail_caller(regs, thread);
}
