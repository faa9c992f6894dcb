/* Bytes, direction, peer and communicator of CUDA copies and allocations, OpenSHMEM transfers and NCCL collectives. */
#include "readers/common.h"
#include "readers/gpu_communicator.h"
#include "readers/size.h"
#include "stack.h"

#define SIZE_FIELDS 32
#define BATCH_CHUNK 64
#define BATCH_CHUNKS 16

INLINE u64 size_field(struct thread *thread, struct size_settings *settings, u64 number)
{
	number += settings->shift - 1;
	OPAQUE(number);
	return thread->scratch[number % SIZE_FIELDS];
}

/* Multiplies the frame's bytes by an argument. False if that cannot be read. */
INLINE bool size_multiply(struct thread *thread, struct size_settings *settings, struct frame *frame, u8 number)
{
	if (!number)
		return true;
	thread->word = size_field(thread, settings, number);
	if (settings->by_reference && read_user(&thread->word, 4, thread->word))
		return false;
	frame->bytes *= settings->narrow || settings->by_reference ? (u32)thread->word : thread->word;
	return true;
}

/* A longer batch than the loop covers stays unsized. */
INLINE void size_add_up(struct thread *thread, struct frame *frame, u64 address, u64 count)
{
	frame->bytes = 0;
	thread->word = count;
	thread->scratch[BATCH_CHUNK] = address;
#pragma nounroll
	for (int chunk = 0; chunk < BATCH_CHUNKS && FRESH(thread)->word; chunk++) {
		__builtin_memset(FRESH(thread)->scratch, 0, BATCH_CHUNK * 8);
		u64 words = FRESH(thread)->word;

		OPAQUE(words);
		if (words > BATCH_CHUNK)
			words = BATCH_CHUNK;
		thread->word -= words;
		if (read_user(FRESH(thread)->scratch, words * 8, thread->scratch[BATCH_CHUNK]))
			return;
		thread->scratch[BATCH_CHUNK] += BATCH_CHUNK * 8;
		u64 sum = 0, *sizes = FRESH(thread)->scratch;
#pragma nounroll
		for (int i = 0; i < BATCH_CHUNK; i++) {
			sum += sizes[i];
			OPAQUE(sum); /* or LLVM vectorises the loop, and spills the lanes */
		}
		frame->bytes += sum;
	}
	if (!FRESH(thread)->word)
		frame->flags |= FRAME_SIZED;
}

INLINE u32 size_direction(struct thread *thread, struct size_settings *settings)
{
	enum { HOST = 1, UNIFIED = 4 }; /* a device's memory and its arrays lie between */

	if (settings->kind) {
		u32 kind = size_field(thread, settings, settings->kind);

		return kind < DIRECTION_UNIFIED ? kind + 1 : DIRECTION_NONE;
	}
	if (!settings->source_memory)
		return settings->direction;
	u32 from = size_field(thread, settings, settings->source_memory);
	u32 to = size_field(thread, settings, settings->destination_memory);

	if (from - HOST > UNIFIED - HOST || to - HOST > UNIFIED - HOST)
		return DIRECTION_NONE;
	if (from == UNIFIED || to == UNIFIED)
		return DIRECTION_UNIFIED;
	return DIRECTION_HTOH + 2 * (from != HOST) + (to != HOST);
}

INLINE void size_peer(struct thread *thread, struct size_settings *settings, struct frame *frame)
{
	frame->detail_kind = settings->inbound ? DETAIL_PEER_IN : DETAIL_PEER_OUT;
	frame->detail_id = UNKNOWN_PEER;
	if (settings->shift) {
		struct abi *abi = abi_of(thread);

		if (!abi || !abi->contexts_use_world_ranks)
			return;
	}
	thread->word = size_field(thread, settings, settings->peer);
	if ((settings->by_reference && read_user(&thread->word, 4, thread->word)) || (s32)thread->word < 0)
		return;
	frame->detail_id = frame->peer = thread->word;
	frame->flags |= FRAME_PEER;
}

int read_size(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	struct point *point = thread ? point_of(thread->cookie) : NULL;
	if (!point)
		return 0;
	struct size_settings *settings = (void *)point->settings;
	struct frame *frame = current_frame(thread);

	if (thread->returning) {
		if (!(frame->flags & FRAME_FAILED))
			gpu_communicator_id(thread, user_word(thread, frame->kept[0]), true);
		return leave_tail_caller(regs, thread);
	}
	if (save_arguments_to(regs, thread, frame, settings->last))
		return 0;
	if (settings->yields) {
		frame->kept[0] = nth(thread, settings->yields);
		return 0;
	}
	if (settings->record &&
	    read_user(thread->scratch, settings->words % SIZE_FIELDS * 8, nth(thread, settings->record)))
		return 0;

	if (settings->peer) {
		size_peer(thread, settings, frame);
	} else if (settings->communicator) {
		frame->detail_kind = DETAIL_ON_GPU_COMMUNICATOR;
		frame->detail_id = gpu_communicator_id(thread, nth(thread, settings->communicator), false);
		note_gpu_collectives(thread);
	} else {
		frame->detail_id = size_direction(thread, settings);
		frame->detail_kind = frame->detail_id ? DETAIL_DIRECTION : DETAIL_NONE;
	}

	if (settings->sizes) {
		size_add_up(thread, frame, size_field(thread, settings, settings->sizes),
			    size_field(thread, settings, settings->count));
		return 0;
	}
	frame->bytes = settings->unit;
	if (settings->type) {
		u32 type = size_field(thread, settings, settings->type);

		frame->bytes = type < 16 ? settings->type_bytes >> 4 * type & 15 : 0;
	}
	if (settings->source_array && (size_field(thread, settings, settings->source_array) ||
				       size_field(thread, settings, settings->destination_array)))
		return 0;
	if (frame->bytes && size_multiply(thread, settings, frame, settings->count) &&
	    size_multiply(thread, settings, frame, settings->rows) &&
	    size_multiply(thread, settings, frame, settings->layers))
		frame->flags |= FRAME_SIZED;
	return 0;
}
