/*
 * Which GPU kernel a launch is of. A launch has only a handle, so the calls that yield handles are read too. A handle
 * that is older than the probes leads to its name through the driver's own object.
 */
#include "readers/common.h"
#include "readers/launch.h"
#include "stack.h"

#define NAME_WORDS (KERNEL_NAME_BYTES / 8)
#define HASHED_PIECES 3 /* a name is kept to its first piece, but templates often differ only later */

struct launch_work {
	u64 arguments[16];
	struct handle_key key;
	u64 id;
	u64 address;  /* of a name */
	u64 not_text; /* its bytes' top bits are set where a word of that name had anything but printable ASCII */
	u64 name[NAME_WORDS];
};

_Static_assert(sizeof(struct launch_work) <= sizeof(((struct thread *)0)->scratch), "the scratch space is too small");

#define EACH_BYTE(value) (0x0101010101010101ULL * (value))

/* Leaves the ID of the name at work->address in work->id. False if it cannot be read. */
INLINE bool launch_hash_name(struct launch_work *work)
{
	work->id = work->not_text = 0;
#pragma nounroll
	for (int piece = 0; piece < HASHED_PIECES; piece++) {
		__builtin_memset(work->name, 0, sizeof(work->name));
		long length = read_user_string(work->name, KERNEL_NAME_BYTES, work->address + piece * (KERNEL_NAME_BYTES - 1));
		if (length < 0)
			return false;
		u64 hash = work->id, not_text = 0;
#pragma nounroll
		for (int i = 0; i < NAME_WORDS; i++) {
			u64 word = work->name[i];

			hash = (hash ^ word) * 0x9e3779b97f4a7c15;
			hash ^= hash >> 32;
			not_text |= word | ((word + EACH_BYTE(0x7f)) ^ (word + EACH_BYTE(0x80 - ' ')));
		}
		work->not_text |= not_text & EACH_BYTE(0x80);
		work->id = hash | KERNEL_IS_NAMED;
		if (length < KERNEL_NAME_BYTES)
			break;
	}
	return true;
}

INLINE void launch_keep_name(struct launch_work *work)
{
	read_user_string(work->name, KERNEL_NAME_BYTES, work->address);
	map_update(MAP(KERNEL_NAMES), &work->id, work->name, 0);
}

INLINE u64 launch_name_in(struct thread *thread, struct name_abi *layout, struct launch_work *work)
{
	if (!layout->is_known || (layout->kind && layout->kind != (u32)user_int(thread, work->key.handle + layout->kind_at)))
		return 0;
	u64 address = user_word(thread, work->key.handle + layout->name_at);

	return layout->has_inner ? user_word(thread, address + layout->inner_at) : address;
}

/* Sets work->address to where the driver keeps the name of work->key.handle. False if that is not known. */
INLINE bool launch_find_name(struct thread *thread, struct launch_work *work)
{
	struct abi *abi = abi_of(thread);

	if (!abi || abi->names_are_wrong)
		return false;
	work->address = launch_name_in(thread, &abi->names[0], work) ?: launch_name_in(thread, &abi->names[1], work);
	return work->address;
}

/* Names the launch's kernel from the driver's object, if what that leads to looks like a symbol. */
INLINE void launch_ask_driver(struct thread *thread)
{
	struct launch_work *work = (void *)thread->scratch;

	if (!launch_find_name(thread, work))
		return;
	/* We may not see a handle being used again, so its name's place and start are part of the key. */
	u64 start = user_word(thread, work->address);

	work->key.handle = ((work->key.handle * 0x9e3779b97f4a7c15 + work->address) * 0x9e3779b97f4a7c15 + start) | KERNEL_IS_NAMED;
	u64 *id = map_lookup(MAP(KERNEL_OF), &work->key);

	if (id) {
		current_frame(thread)->detail_id = *id;
		return;
	}
	if (!launch_hash_name(work) || work->not_text)
		return;
	read_user(&FRESH(thread)->word, 1, work->address);
	u8 first = FRESH(thread)->word;

	if ((u8)((first | 0x20) - 'a') >= 26 && first != '_' && first != '$')
		return;
	launch_keep_name(work);
	map_update(MAP(KERNEL_OF), &work->key, &work->id, 0);
	current_frame(thread)->detail_id = work->id;
}

/* A look-up by name tests the layout. The new handle must lead to a name with the same start. */
INLINE void launch_check_layout(struct thread *thread, struct launch_work *work)
{
	if (!launch_find_name(thread, work))
		return;
	work->name[0] = work->name[1] = 0;
	if (read_user_string(&work->name[0], 8, work->address) < 0 ||
	    read_user_string(&work->name[1], 8, current_frame(thread)->kept[1]) < 0)
		return;
	struct abi *abi = abi_of(thread);

	if (abi && work->name[0] != work->name[1])
		abi->names_are_wrong = true;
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

		/* A page that the process has yet to touch cannot be read. The pointer then stands for the kernel. */
		if (settings->indirect)
			subject = user_word(thread, subject) ?: nth(FRESH(thread), settings->kernel);
		if (settings->yields) {
			frame->kept[0] = nth(thread, settings->yields);
			frame->kept[1] = subject;
			return 0;
		}
		if (launch_look_up(work, subject) || !settings->from_stub)
			frame->detail_id = work->id;
		else
			frame->detail_id = caller_at(regs, thread, frame->sp);
		frame->detail_kind = DETAIL_KERNEL;
		if (settings->of_driver && !(frame->detail_id & KERNEL_IS_NAMED))
			launch_ask_driver(FRESH(thread));
		return 0;
	}

	if (frame->flags & FRAME_FAILED)
		return leave_tail_caller(regs, thread);
	bool is_known = true;

	if (settings->name) {
		work->key.handle = user_word(thread, frame->kept[0]);
		if (settings->of_driver)
			launch_check_layout(thread, work);
		OPAQUE(thread);
		work = (void *)thread->scratch;
		work->address = current_frame(thread)->kept[1];
		if ((is_known = launch_hash_name(work)))
			launch_keep_name(work);
	} else {
		launch_look_up(work, frame->kept[1]);
	}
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
