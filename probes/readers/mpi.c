/* Bytes, communicator, peer and tag of an MPI call. Only the C functions are read: a Fortran binding calls them. */
#include "readers/mpi/describe.h"
#include "readers/mpi/requests.h"
#include "stack.h"

#define CHUNKS_AT_ONCE 8
#define TYPES_AT_ONCE 32

INLINE s32 int_argument(struct thread *thread, u8 number)
{
	return nth(FRESH(thread), number);
}

INLINE void give_up(struct thread *thread)
{
	CALL->flags &= ~FRAME_SIZED;
	WORK->left = 0;
}

/* The call's peer is whom it may wait for, and its detail is whom it sends to. */
INLINE void find_peers(struct thread *thread)
{
	WORK->ranks[DESTINATION] = SETTINGS->destination ? int_argument(thread, SETTINGS->destination) : ABI->proc_null;
	WORK->ranks[SOURCE] = SETTINGS->source ? int_argument(thread, SETTINGS->source) : ABI->proc_null;
	if (SETTINGS->window)
		WORK->ranks[DESTINATION] = int_argument(thread, SETTINGS->target);
	if (SETTINGS->root)
		WORK->ranks[SOURCE] = int_argument(thread, SETTINGS->root);
	resolve_comm(thread, nth(FRESH(thread), SETTINGS->window ?: SETTINGS->comm));

	if (SETTINGS->window && int_argument(thread, SETTINGS->target) != ABI->proc_null) {
		CALL->detail_id = WORK->ranks[DESTINATION] < 0 ? UNKNOWN_PEER : WORK->ranks[DESTINATION];
		CALL->detail_kind = SETTINGS->inbound ? DETAIL_PEER_IN : DETAIL_PEER_OUT;
	}
	WORK->with = SETTINGS->destination || SETTINGS->source ? WITH_NOBODY : WITH_ALL;
	if (SETTINGS->root && WORK->ranks[SOURCE] >= 0) {
		CALL->peer = WORK->ranks[SOURCE];
		CALL->flags |= FRAME_ROOT;
	}
	u8 tag = 0;
	if (SETTINGS->destination && int_argument(thread, SETTINGS->destination) != ABI->proc_null) {
		CALL->peer = WORK->ranks[DESTINATION];
		CALL->detail_id = CALL->peer < 0 ? UNKNOWN_PEER : CALL->peer;
		CALL->detail_kind = DETAIL_PEER_OUT;
		WORK->with = CALL->peer < 0 ? WITH_UNKNOWN : CALL->peer;
		tag = SETTINGS->tag;
	}
	if (SETTINGS->source && int_argument(thread, SETTINGS->source) != ABI->proc_null) {
		if (tag) {
			CALL->flags |= FRAME_EXCHANGE;
			current_frame(thread)->send_tag = int_argument(thread, tag);
		}
		CALL->peer = WORK->ranks[SOURCE];
		/* MPI_ANY_SOURCE is the one negative source besides MPI_PROC_NULL. */
		WORK->with = int_argument(thread, SETTINGS->source) < 0 ? WITH_ANY : CALL->peer < 0 ? WITH_UNKNOWN : CALL->peer;
		tag = SETTINGS->source_tag;
	}
	if (!tag)
		return;
	CALL->tag = int_argument(thread, tag);
	CALL->flags |= (CALL->peer >= 0 ? FRAME_PEER : 0) | (CALL->tag >= 0 ? FRAME_TAG : 0);
}

INLINE bool moves_nothing(struct thread *thread)
{
	u8 other = SETTINGS->destination ?: SETTINGS->source ?: SETTINGS->target ?: SETTINGS->root;

	return !SETTINGS->type || (other && int_argument(thread, other) == ABI->proc_null);
}

/* Picks the counts and types that the standard does not ignore in this call. False if that cannot be told. */
INLINE bool choose_side(struct thread *thread)
{
	bool receives = false;

	if (SETTINGS->receives == RECEIVES_SCATTER) {
		if (COMM->rank < 0)
			return false;
		receives = int_argument(thread, SETTINGS->root) != (COMM->inter ? ABI->root : COMM->rank);
	} else if (SETTINGS->receives) {
		receives = WORK->arguments[0] == ABI->in_place ||
			   (SETTINGS->receives == RECEIVES_GATHER && int_argument(thread, SETTINGS->root) == ABI->root);
	}
	WORK->counts = nth(FRESH(thread), receives ? SETTINGS->receive_count : SETTINGS->count);
	WORK->types = nth(FRESH(thread), receives ? SETTINGS->receive_type : SETTINGS->type);
	WORK->shape = receives ? SETTINGS->receive_shape : SETTINGS->shape;
	/* MPI_Scatterv sends nothing away from its root, nor does MPI_Gatherv's root on an intercommunicator. */
	if (receives && (!SETTINGS->receive_type || (WORK->shape == SHAPE_OWN && COMM->inter))) {
		WORK->shape = SHAPE_COUNT;
		WORK->counts = 0;
	}
	return true;
}

INLINE u64 count_bytes(struct thread *thread)
{
	return SETTINGS->large ? 8 : 4;
}

/* Says in which phase the size is found, and how much is left to do there. */
INLINE void begin_transfer(struct thread *thread)
{
	if (SETTINGS->comm || SETTINGS->window)
		find_peers(thread);
	CACHE->phase = PHASE_ELEMENTS;
	WORK->elements = WORK->left = 0;
	if (!SETTINGS->type && !SETTINGS->persistent)
		return give_up(thread);
	if (moves_nothing(thread))
		return;
	if (!choose_side(thread) || (WORK->shape >= SHAPE_OWN && COMM->rank < 0))
		return give_up(thread);

	WORK->left = 1;
	if (WORK->shape == SHAPE_COUNT) {
		WORK->elements = SETTINGS->large ? WORK->counts : (s32)WORK->counts;
		if (SETTINGS->parts)
			WORK->elements *= int_argument(thread, SETTINGS->parts);
	} else if (WORK->shape == SHAPE_SINGLE) {
		WORK->elements = 1;
	} else if (WORK->shape == SHAPE_OWN) {
		WORK->counts += COMM->rank * count_bytes(thread);
		CACHE->phase = PHASE_SUM;
	} else if (WORK->shape >= SHAPE_NEIGHBOURS) {
		WORK->left = out_degree(thread);
		if (WORK->left < 0)
			return give_up(thread);
		if (WORK->shape == SHAPE_NEIGHBOURS)
			CACHE->phase = PHASE_SUM;
		else
			WORK->shape = SHAPE_TYPED_SUM;
	} else {
		WORK->left = WORK->shape == SHAPE_LOCAL_SUM ? COMM->size : COMM->remote_size;
		if (WORK->shape != SHAPE_TYPED_SUM)
			CACHE->phase = PHASE_SUM;
	}
}

INLINE void begin_start(struct thread *thread)
{
	CACHE->phase = PHASE_START;
	WORK->counts = nth(FRESH(thread), SETTINGS->requests);
	WORK->left = SETTINGS->count ? int_argument(thread, SETTINGS->count) : 1;
	if (WORK->left == 1)
		CALL->flags |= FRAME_PEER | FRAME_TAG | FRAME_PARTY;
}

/* Adds the next counts of an array to the elements. */
INLINE void add_counts(struct thread *thread)
{
#pragma nounroll
	for (int chunk = 0; chunk < CHUNKS_AT_ONCE && WORK->left > 0; chunk++) {
		__builtin_memset(WORK->chunk, 0, sizeof(WORK->chunk));
		u64 bytes = WORK->left * count_bytes(thread);

		OPAQUE(bytes);
		if (bytes > sizeof(WORK->chunk))
			bytes = sizeof(WORK->chunk);
		if (read_user(WORK->chunk, bytes, WORK->counts))
			return give_up(thread);
		WORK->counts += sizeof(WORK->chunk);
		WORK->left -= SETTINGS->large ? CHUNK_WORDS : 2 * CHUNK_WORDS;

		/* A word is two ints, or the halves of one large count. A negative count shows in `signs`. */
		u64 low = 0, high = 0, signs = 0, *words = WORK->chunk;
#pragma nounroll
		for (int i = 0; i < CHUNK_WORDS; i++) {
			low += (u32)words[i];
			high += words[i] >> 32;
			signs |= words[i];
			OPAQUE(signs); /* or LLVM vectorises the loop, and spills the lanes */
		}
		if (signs & (SETTINGS->large ? 1ULL << 63 : 1ULL << 63 | 1ULL << 31))
			return give_up(thread);
		WORK->elements += low + (SETTINGS->large ? high << 32 : high);
	}
	if (WORK->left <= 0) {
		CACHE->phase = PHASE_ELEMENTS;
		WORK->left = 1;
	}
}

/* Adds the elements to the bytes: those that were counted, or the next of two arrays of counts and types. */
INLINE void add_elements(struct thread *thread)
{
#pragma nounroll
	for (int i = 0; i < TYPES_AT_ONCE && WORK->left > 0; i++) {
		WORK->left--;
		WORK->object = WORK->types;
		if (WORK->shape == SHAPE_TYPED_SUM) {
			if (read_user(&WORK->elements, count_bytes(thread), WORK->counts))
				return give_up(thread);
			if (!SETTINGS->large)
				WORK->elements = (s32)WORK->elements;
			read_user(&WORK->object, handle_bytes(thread), WORK->types);
			WORK->counts += count_bytes(thread);
			WORK->types += handle_bytes(thread);
		}
		if (!WORK->elements)
			continue;
		s64 size = type_size(thread, WORK->object);

		if (size < 0 || WORK->elements < 0)
			return give_up(thread);
		CALL->bytes += WORK->elements * size;
	}
}

/* False if there is nothing more to do. */
INLINE bool begin(struct pt_regs *regs, struct thread *thread)
{
	struct abi *abi = abi_of(thread);
	if (!abi || !abi->mpi.family)
		return false;
	*ABI = abi->mpi;
	if (!abi->world) {
		u64 world = read_world(thread);

		if (world)
			abi->world = world;
	}
	struct point *point = point_of(thread->cookie);
	if (!point)
		return false;
	*SETTINGS = *(struct mpi_settings *)point->settings;
	if (SETTINGS->action == ACTION_WORLD) {
		abi->saw_init |= ABI->rank_at && !abi->world && !thread->returning;
		return false;
	}
	if (thread->returning) {
		remember_request(thread, current_frame(thread));
		return false;
	}
	WORK->reader = own_reader(point);
	WORK->valid_while = abi->comms_freed + 1;
	if (SETTINGS->action == ACTION_FREE || SETTINGS->action == ACTION_NAME) {
		ADD(abi->comms_freed, 1);
		save_arguments(regs, FRESH(thread));
		WORK->key.handle = nth(FRESH(thread), SETTINGS->comm);
		if (SETTINGS->action == ACTION_FREE)
			request_key(thread, WORK->key.handle);
		if (SETTINGS->comm)
			forget_comm(thread, WORK->key.handle);
		return false;
	}
	*CALL = (struct request){.flags = FRAME_SIZED, .tag = -1};
	struct frame *frame = current_frame(thread);

	frame->kept[0] = 0;
	return !save_arguments_to(regs, FRESH(thread), frame, SETTINGS->last);
}

INLINE void finish(struct thread *thread, struct frame *frame)
{
	if (SETTINGS->comm) {
		CALL->party = (u64)COMM->id << 32 | (u32)WORK->with;
		CALL->flags |= FRAME_PARTY;
	}
	frame->party = CALL->party;
	frame->bytes = CALL->bytes;
	frame->peer = CALL->peer;
	frame->tag = CALL->tag;
	frame->detail_id = CALL->detail_id;
	frame->kept[0] = nth(FRESH(thread), SETTINGS->comm + SETTINGS->persistent + SETTINGS->nonblocking);
	frame->kept[1] = CALL->detail_kind << 16 | CALL->flags;
	if (SETTINGS->persistent)
		return;
	frame->detail_kind = CALL->detail_kind;
	frame->flags |= CALL->flags;
	if (frame->point_flags & POINT_POLL) {
		struct poll *poll = next_poll(thread);

		poll->requests = 0;
		poll->awaited = (struct awaited){0, CALL->party, CALL->tag, frame->function};
	}
}

int read_mpi(struct pt_regs *regs)
{
	struct thread *thread = known_thread();
	if (!thread)
		return 0;

	if (CACHE->phase == PHASE_ENTRY) {
		if (!begin(regs, thread))
			return thread->returning ? leave_tail_caller(regs, thread) : 0;
		if (SETTINGS->action == ACTION_START)
			begin_start(thread);
		else
			begin_transfer(thread);
	}
	if (CACHE->phase == PHASE_START)
		start_requests(thread);
	if (CACHE->phase == PHASE_SUM)
		add_counts(thread);
	if (CACHE->phase == PHASE_ELEMENTS)
		add_elements(thread);
	if (WORK->left > 0) {
		/* This comes back only at the kernel's limit on tail calls. */
		tail_call(regs, MAP(READERS), WORK->reader);
		give_up(thread);
	}
	if (SETTINGS->comm && !COMM->id && CACHE->phase != PHASE_MEMBERS)
		recall_comm(thread);
	if (CACHE->phase == PHASE_MEMBERS) {
		if (list_members(thread))
			tail_call(regs, MAP(READERS), WORK->reader);
		finish_description(thread);
	}
	CACHE->phase = PHASE_ENTRY;
	finish(thread, current_frame(FRESH(thread)));
	return 0;
}
