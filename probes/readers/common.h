/* Shared by the readers of this folder. */
#pragma once

#include "reader.h"
#include "readers/abi.h"
#include "readers/value.h"

_Static_assert(sizeof(struct abi) <= sizeof(((struct process *)0)->abi), "the process record is too small");

#define UNKNOWN_PEER (~0ULL)

/* Returns 0 on success. Arguments on the stack cost a read, so only a function that needs them pays for it. */
INLINE long save_arguments_to(struct pt_regs *regs, struct thread *thread, struct frame *frame, u8 last)
{
	save_arguments(regs, thread);
	return last > REGISTER_ARGUMENTS ? save_stack_arguments(thread, frame) : 0;
}

/* An argument, counted from 1. */
INLINE u64 nth(struct thread *thread, u64 number)
{
	return argument(thread, number - 1);
}

/* These give 0 for memory that cannot be read. */
INLINE u64 user_word(struct thread *thread, u64 address)
{
	read_user(&FRESH(thread)->word, 8, address);
	return FRESH(thread)->word;
}

INLINE s32 user_int(struct thread *thread, u64 address)
{
	read_user(&FRESH(thread)->word, 4, address);
	return FRESH(thread)->word;
}

/* The number of the function's own reader, which comes second where a value is logged. */
INLINE u8 own_reader(struct point *point)
{
	return ((struct value_settings *)&point->settings[VALUE_SETTINGS_WORD])->next ?: point->reader;
}

INLINE struct abi *abi_of(struct thread *thread)
{
	struct process *process = process_at(thread->slot);

	return process ? (struct abi *)process->abi : NULL;
}
